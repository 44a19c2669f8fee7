//! Frames on their way to a socket.
//!
//! Invariant: small frames are copied together, so one write carries many; large ones are never
//! copied. An emptied queue gives back what a burst made it allocate.

use std::collections::VecDeque;

use bytes::{Buf, Bytes};

const LARGE: usize = 16 * 1024;
/// Copied frames are sealed into a chunk at this size, so written ones are freed as they go.
const CHUNK: usize = 64 * 1024;
const KEPT: usize = 4 * 1024;

#[derive(Default)]
pub struct WriteQueue {
    chunks: VecDeque<Bytes>,
    tail: Vec<u8>,
    tail_written: usize,
    len: usize,
    /// Whether it keeps a whole chunk's room when empty, as befits one that many clients fill.
    is_roomy: bool,
}

impl WriteQueue {
    pub fn new(is_roomy: bool) -> Self {
        Self { is_roomy, ..Self::default() }
    }

    #[inline]
    pub fn push(&mut self, frame: &Bytes) {
        if frame.len() < LARGE {
            return self.copy(frame);
        }
        self.seal();
        self.len += frame.len();
        self.chunks.push_back(frame.clone());
    }

    #[inline]
    pub fn copy(&mut self, frame: &[u8]) {
        if self.tail.len() >= CHUNK {
            self.seal();
        }
        self.len += frame.len();
        self.tail.extend_from_slice(frame);
    }

    fn seal(&mut self) {
        if self.tail.is_empty() {
            return;
        }
        let mut chunk = Bytes::from(std::mem::take(&mut self.tail));
        chunk.advance(std::mem::take(&mut self.tail_written));
        if !chunk.is_empty() {
            self.chunks.push_back(chunk);
        }
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The next bytes to write.
    pub fn front(&self) -> &[u8] {
        self.chunks.front().map_or(&self.tail[self.tail_written..], |chunk| chunk)
    }

    /// Drops `written` bytes of `front`.
    pub fn advance(&mut self, written: usize) {
        self.len -= written;
        match self.chunks.front_mut() {
            Some(chunk) if written < chunk.len() => chunk.advance(written),
            Some(_) => drop(self.chunks.pop_front()),
            None => self.tail_written += written,
        }
        if self.len == 0 {
            self.tail_written = 0;
            self.tail.clear();
            self.tail.shrink_to(if self.is_roomy { CHUNK } else { KEPT });
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::resp::seeded(64))]
        #[test]
        fn bytes_leave_in_the_order_they_came(steps in prop::collection::vec((0..40_000_usize, 0..30_000_usize), 0..40)) {
            let (mut queue, mut pushed, mut written) = (WriteQueue::default(), Vec::new(), Vec::new());
            for (index, (size, room)) in steps.into_iter().chain([(0, usize::MAX); 90]).enumerate() {
                let frame = Bytes::from(vec![index as u8; size]);
                pushed.extend_from_slice(&frame);
                queue.push(&frame);
                let taken = room.min(queue.front().len());
                written.extend_from_slice(&queue.front()[..taken]);
                queue.advance(taken);
            }
            prop_assert!(queue.is_empty() && written == pushed);
        }
    }
}
