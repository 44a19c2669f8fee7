//! A TCP relay that can lead elsewhere, cut its connections, or let them go silent.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU16, AtomicUsize};
use std::sync::{Arc, Mutex};

use super::free_port;

#[derive(Default)]
struct Shared {
    target: AtomicU16,
    era: AtomicUsize,
    ended: AtomicBool,
    sockets: Mutex<Vec<TcpStream>>,
    recording: Mutex<Option<Vec<String>>>,
}

pub struct Relay {
    pub port: u16,
    shared: Arc<Shared>,
}

impl Relay {
    pub fn to(target: u16) -> Self {
        let relay = Self { port: free_port(), shared: Arc::default() };
        relay.redirect(target);
        let (listener, shared) =
            (TcpListener::bind(("127.0.0.1", relay.port)).unwrap(), relay.shared.clone());
        std::thread::spawn(move || {
            for near in listener.incoming().flatten().take_while(|_| !shared.ended.load(SeqCst)) {
                let Ok(far) = TcpStream::connect(("127.0.0.1", shared.target.load(SeqCst))) else {
                    continue;
                };
                for (from, to) in [(&near, &far), (&far, &near)] {
                    from.set_nodelay(true).unwrap();
                    shared.sockets.lock().unwrap().push(from.try_clone().unwrap());
                    let (from, to, shared) =
                        (from.try_clone().unwrap(), to.try_clone().unwrap(), shared.clone());
                    let era = shared.era.load(SeqCst);
                    std::thread::spawn(move || pump(from, to, &shared, era));
                }
            }
        });
        relay
    }

    /// New connections go here, as after a change in DNS.
    pub fn redirect(&self, target: u16) {
        self.shared.target.store(target, SeqCst);
    }

    /// Open connections stay open and carry nothing, as after a lost route.
    pub fn silence(&self) {
        self.shared.era.fetch_add(1, SeqCst);
    }

    /// What passes either way during `action`, read by read.
    pub fn record(&self, action: impl FnOnce()) -> Vec<String> {
        *self.shared.recording.lock().unwrap() = Some(Vec::new());
        action();
        self.shared.recording.lock().unwrap().take().unwrap()
    }

    pub fn cut(&self) {
        self.shared
            .sockets
            .lock()
            .unwrap()
            .drain(..)
            .for_each(|socket| drop(socket.shutdown(Shutdown::Both)));
    }
}

fn pump(mut from: TcpStream, mut to: TcpStream, shared: &Shared, era: usize) {
    let is_open = || shared.era.load(SeqCst) == era;
    let mut buffer = [0; 16 * 1024];
    while let Ok(count @ 1..) = from.read(&mut buffer) {
        if let Some(recording) = &mut *shared.recording.lock().unwrap() {
            recording.push(String::from_utf8_lossy(&buffer[..count]).into());
        }
        if !is_open() || to.write_all(&buffer[..count]).is_err() {
            break;
        }
    }
    if is_open() {
        to.shutdown(Shutdown::Both).ok();
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        self.shared.ended.store(true, SeqCst);
        TcpStream::connect(("127.0.0.1", self.port)).ok();
        self.cut();
    }
}
