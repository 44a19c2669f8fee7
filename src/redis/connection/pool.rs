//! One thread's shared connections.
//!
//! Invariant: there is at most one open link for each node and profile, so requests that one
//! sender makes under one profile reach a node in order.

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;
use std::sync::Arc;

use super::link::Link;
use super::node::{Failure, Node, Sender};
use super::profile::Profile;

/// Redis hangs up on a request past `proto-max-bulk-len`, which can be set as low as 1 MB.
pub const LARGEST_SHARED: usize = 512 * 1024;
/// Past this many profiles, links that nobody holds are closed.
const KEPT: usize = 32;

#[derive(Default)]
pub struct Pool {
    sender: Sender,
    links: RefCell<HashMap<Profile, Vec<Rc<Link>>, foldhash::fast::RandomState>>,
}

impl Pool {
    pub fn own() -> Rc<Self> {
        Rc::new(Self { sender: Sender::Snowshed, ..Self::default() })
    }

    pub fn link(&self, node: &Arc<Node>, profile: &Profile) -> Result<Rc<Link>, Failure> {
        node.check_for(self.sender)?;
        let mut all = self.links.borrow_mut();
        let fits = |link: &&Rc<Link>| Arc::ptr_eq(link.node(), node) && !link.is_closed();
        if let Some(link) = all.get(profile).and_then(|links| links.iter().find(fits)) {
            return Ok(link.clone());
        }
        let crowded = all.len() >= KEPT;
        all.retain(|_, links| {
            let unused = |link: &Rc<Link>| Rc::strong_count(link) == 1 && link.is_idle();
            links.retain(|link| !(link.is_closed() || crowded && unused(link)));
            !links.is_empty()
        });
        let link = Rc::new(Link::open(node.clone(), self.sender, profile, None));
        all.entry(profile.clone()).or_default().push(link.clone());
        Ok(link)
    }

    /// Closes every link that nobody else holds, whatever it is waiting for.
    pub fn clear(&self) {
        self.links.take();
    }
}
