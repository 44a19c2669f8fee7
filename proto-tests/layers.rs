//! Imports point one way: down the list of top folders, and never round in a circle of files.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use regex::Regex;

const LAYERS: &str = "cli app learning admin proxy fleet context feed cache redis postgres config analysis metrics problems net key resp";

/// Each module by its path, with its source up to its tests.
fn modules(folder: &Path, found: &mut BTreeMap<String, String>) {
    for path in folder.read_dir().unwrap().map(|entry| entry.unwrap().path()) {
        if path.is_dir() {
            modules(&path, found);
        } else if let Some(name) = path.to_str().unwrap().strip_suffix(".rs") {
            let name = name.trim_start_matches("src/").trim_end_matches("/mod").replace('/', "::");
            let source = std::fs::read_to_string(&path).unwrap();
            found.insert(name, source.split("#[cfg(test)]\nmod ").next().unwrap().to_owned());
        }
    }
}

/// The modules that each module imports from.
fn imports() -> BTreeMap<String, BTreeSet<String>> {
    let (mut sources, paths) = (
        BTreeMap::new(),
        Regex::new(r"(?m)(?:^use super|^use crate|[^(]\bcrate)((?:::[a-z_]+)+)").unwrap(),
    );
    modules(Path::new("src"), &mut sources);
    let imported_by = |module: &str, source: &str| {
        let parent = module.rsplit_once("::").map_or("", |(parent, _)| parent);
        let resolve = |found: regex::Captures<'_>| {
            let base = if found[0].starts_with("use super") { parent } else { "" };
            let path = format!("{base}{}", &found[1]).trim_start_matches(':').to_owned();
            let prefixes = std::iter::successors(Some(&*path), |it| Some(it.rsplit_once("::")?.0));
            prefixes.map(str::to_owned).find(|it| sources.contains_key(it))
        };
        paths.captures_iter(source).filter_map(resolve).filter(|it| it != module).collect()
    };
    sources.iter().map(|(module, source)| (module.clone(), imported_by(module, source))).collect()
}

#[test]
fn a_top_folder_imports_only_from_those_below_it() {
    let layer = |module: &str| {
        LAYERS.split(' ').position(|it| module.split("::").next() == Some(it)).expect(module)
    };
    let imports = imports();
    assert!(
        imports["proxy::session"].contains("proxy::worker")
            && imports["proxy::session"].contains("cache")
    );
    for (module, imported) in imports.iter().filter(|(it, _)| !["lib", "main"].contains(&&***it)) {
        imported.iter().for_each(|it| assert!(layer(it) >= layer(module), "{module} imports {it}"));
    }
}

#[test]
fn no_files_import_each_other_in_a_circle() {
    let mut left = imports();
    // What imports nothing that is left, or is imported by nothing, is in no circle.
    while let Some(free) = left.iter().find(|(module, imported)| {
        imported.iter().all(|it| !left.contains_key(it))
            || left.values().all(|it| !it.contains(*module))
    }) {
        left.remove(&free.0.clone());
    }
    assert!(left.is_empty(), "{:?}", left.keys());
}

#[test]
fn only_one_folder_of_the_proxy_reads_a_commands_name() {
    let mut sources = BTreeMap::new();
    modules(Path::new("src/proxy"), &mut sources);
    let reads_name = Regex::new(r"\blowered\(|eq_ignore_ascii_case\(b").unwrap();
    sources.retain(|module, source| {
        reads_name.is_match(source) && !module.starts_with("proxy::command")
    });
    assert!(sources.is_empty(), "{:?}", sources.keys());
}
