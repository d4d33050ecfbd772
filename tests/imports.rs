//! The source's layers: nothing in `src/eval` imports in a circle, and `train` and `eval` never import each other.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use regex::Regex;

/// A module's path from the crate's root, such as `["eval", "source"]`.
type Module = Vec<String>;

/// The code of every module below `folder`, without comments and unit tests.
fn read_modules(folder: &Path, parent: &Module, modules: &mut BTreeMap<Module, String>) {
    for entry in fs::read_dir(folder).unwrap() {
        let path = entry.unwrap().path();
        let mut module = parent.clone();
        let stem = path.file_stem().unwrap().to_str().unwrap();
        if stem != "mod" {
            module.push(stem.to_owned());
        }
        if path.is_dir() {
            read_modules(&path, &module, modules);
        } else {
            let text = fs::read_to_string(&path).unwrap();
            let code = text.split("#[cfg(test)]\nmod tests {").next().unwrap();
            let lines: Vec<_> = code.lines().filter(|line| !line.trim_start().starts_with("//")).collect();
            modules.insert(module, lines.join("\n"));
        }
    }
}

fn modules_of(name: &str) -> BTreeMap<Module, String> {
    let mut modules = BTreeMap::new();
    read_modules(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src").join(name), &vec![name.to_owned()], &mut modules);
    modules
}

/// Every path in the code that begins with `crate::` or `super::`, from the crate's root.
fn named_paths(module: &Module, code: &str) -> Vec<Module> {
    let pattern = Regex::new(r"\b((?:crate|super)::(?:\w+::)*)(\{[^}]*\}|\w+|\*)").unwrap();
    let mut paths = Vec::new();
    for found in pattern.captures_iter(code) {
        for item in found[2].trim_matches(['{', '}']).split(',').filter(|item| !item.trim().is_empty()) {
            let mut path = module.clone();
            for segment in format!("{}{}", &found[1], item.trim()).split("::") {
                match segment {
                    "crate" => path.clear(),
                    "super" => path.truncate(path.len() - 1),
                    name => path.push(name.to_owned()),
                }
            }
            paths.push(path);
        }
    }
    paths
}

/// What each module depends on: its children, and the modules that it names.
fn dependencies(modules: &BTreeMap<Module, String>) -> BTreeMap<Module, BTreeSet<Module>> {
    let mut graph = BTreeMap::new();
    for (module, code) in modules {
        let children = modules.keys().filter(|other| other.len() == module.len() + 1 && other.starts_with(module));
        let mut used: BTreeSet<Module> = children.cloned().collect();
        for path in named_paths(module, code) {
            let owner = modules.keys().filter(|other| path.starts_with(other)).max_by_key(|other| other.len());
            used.extend(owner.cloned());
        }
        used.remove(module);
        graph.insert(module.clone(), used);
    }
    graph
}

/// The modules that are in a circle, or depend on one.
fn in_circles(mut graph: BTreeMap<Module, BTreeSet<Module>>) -> Vec<String> {
    let is_leaf = |used: &BTreeSet<Module>, graph: &BTreeMap<Module, _>| !used.iter().any(|m| graph.contains_key(m));
    while let Some(leaf) = graph.iter().find(|(_, used)| is_leaf(used, &graph)).map(|(module, _)| module.clone()) {
        graph.remove(&leaf);
    }
    graph.keys().map(|module| module.join("::")).collect()
}

#[test]
fn nothing_in_eval_imports_in_a_circle() {
    assert_eq!(in_circles(dependencies(&modules_of("eval"))), Vec::<String>::new());
}

#[test]
fn a_child_that_imports_from_its_parent_is_noticed() {
    let mut modules = modules_of("eval");
    let child = modules.get_mut(&vec!["eval".to_owned(), "error".to_owned()]).unwrap();
    child.push_str("use super::Settings;");
    assert!(in_circles(dependencies(&modules)).contains(&"eval::error".to_owned()));
}

#[test]
fn train_and_eval_never_import_each_other() {
    for (name, other) in [("train", "eval"), ("eval", "train")] {
        for (module, code) in modules_of(name) {
            let paths = named_paths(&module, &code);
            assert!(paths.iter().all(|path| path[0] != other), "{} imports {other}", module.join("::"));
        }
    }
}
