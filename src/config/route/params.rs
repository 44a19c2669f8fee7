//! A route's `params`. Invariant: it gives one rule for each placeholder, in order.

use regex::Regex;
use toml::de::DeValue;

use crate::config::section::Section;
use crate::config::value::{integer, one_of, parsed, text};
use crate::key::{Encoding, Pattern, Rule, Template};

pub fn read_rules(section: &mut Section<'_>, key: &Template) -> Vec<Rule> {
    let mut params = section.section("params", "`params`, which names the key's placeholders");
    let rule = |name: &str| {
        let mut param = params.section(name, "a placeholder's rules");
        let case = one_of(&[("sensitive", false), ("insensitive", true)]);
        let rule = Rule {
            min: param.get("min", integer(i64::MIN..=i64::MAX)),
            max: param.get("max", integer(i64::MIN..=i64::MAX)),
            pattern: param.get("pattern", parsed(whole_pattern)).map(Pattern),
            max_length: param.get("max_length", integer(1..=65_536)),
            values: param.get("values", values),
            ignores_case: param.get("case", case).unwrap_or(false),
            encoding: param
                .get("encoding", one_of(&[("url", Encoding::Url), ("form", Encoding::Form)])),
        };
        if rule.min.zip(rule.max).is_some_and(|(min, max)| min > max) {
            param.fault("min", "`min` is above `max`, so no key would be valid; swap them");
        }
        rule
    };
    key.placeholders().iter().map(|placeholder| placeholder.name.as_str()).map(rule).collect()
}

fn whole_pattern(pattern: &str) -> Result<Regex, String> {
    let anchored = Regex::new(pattern).and_then(|_| Regex::new(&format!("^(?:{pattern})$")));
    anchored.map_err(|error| {
        format!("bad pattern: {}", error.to_string().lines().last().unwrap_or_default())
    })
}

fn values(list: &DeValue<'_>) -> Result<Vec<String>, String> {
    let value = |item: &DeValue<'_>| {
        let number = integer::<i64>(i64::MIN..=i64::MAX)(item).map(|number| number.to_string());
        number.or_else(|_| text(item)).ok().filter(|text| !text.is_empty())
    };
    let items = list.as_array().filter(|items| !items.is_empty());
    items
        .and_then(|items| items.iter().map(|item| value(item.get_ref())).collect())
        .ok_or_else(|| "expected a list such as [\"en\", \"de\"], with nothing empty".into())
}
