//! A route's fingerprint is stored. If one changed, an upgrade would purge that kind of route.

use snowshed::cache::RouteTable;
use snowshed::config::{Config, Overrides};
use snowshed::postgres::Database;

#[test]
fn each_kind_of_route_keeps_its_fingerprint() {
    for line in include_str!("fingerprints.tsv").lines() {
        let [fingerprint, postgres, route] = line.split('\t').collect::<Vec<_>>()[..] else {
            panic!("{line}")
        };
        let text = format!(
            "[postgres]\nurl = 'postgres://app@127.0.0.1/shop'\n{postgres}\n[[route]]\nkey = 'k:{{id}}'\n{}",
            route.replace("; ", "\n")
        );
        let config = Config::parse(None, &text, Overrides::default()).unwrap();
        let database = config.postgres.as_ref().map(|it| Database::new(it, "snowshed").unwrap());
        let routes = RouteTable::new("snowshed", &config.routes, database.as_ref());
        assert_eq!(routes.iter().next().unwrap().fingerprint(), fingerprint, "{route}");
    }
}
