//! Picks a key's route. The first that matches wins, and snowshed's own keys match none.

use super::Template;

/// A route's position in the configuration.
pub type RouteId = usize;

pub struct Router {
    reserved_prefix: Vec<u8>,
    routes: Vec<(u32, Template)>,
    /// For each first byte, the routes that such a key could match, in order.
    by_first_byte: Vec<Vec<RouteId>>,
}

impl Router {
    /// `routes` gives each route's Redis database and template.
    pub fn new(namespace: &str, routes: Vec<(u32, Template)>) -> Self {
        let starting_with = |byte| {
            let fits = |id: &RouteId| routes[*id].1.prefix().first().is_none_or(|b| *b == byte);
            (0..routes.len()).filter(fits).collect()
        };
        let by_first_byte = (0..=u8::MAX).map(starting_with).collect();
        Self { reserved_prefix: format!("{namespace}:").into_bytes(), routes, by_first_byte }
    }

    pub fn is_empty(&self) -> bool {
        self.routes.is_empty()
    }

    #[inline]
    pub fn find(&self, db: u32, key: &[u8]) -> Option<RouteId> {
        let mut candidates = self.by_first_byte[usize::from(*key.first()?)].iter().copied();
        candidates
            .find(|&id| self.routes[id].0 == db && self.routes[id].1.matches(key))
            .filter(|_| !key.starts_with(&self.reserved_prefix))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn first_match_in_the_right_database() {
        let routes = [(0, "p:{id}:name"), (0, "p:{id}"), (1, "{any}")];
        let router =
            Router::new("ns", routes.map(|(db, t)| (db, Template::parse(t).unwrap())).into());
        assert_eq!(router.find(0, b"p:1:name"), Some(0));
        assert_eq!(router.find(0, b"p:1"), Some(1));
        assert_eq!(router.find(1, b"p:1"), Some(2));
        assert_eq!(router.find(0, b"q"), None);
        assert_eq!(router.find(1, b"ns:1:lease"), None);
        assert_eq!(router.find(1, b""), None);
    }
}
