//! The source's layers: no file imports in a circle, and Burn stays beneath the trainer.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use regex::Regex;

const ROOT: &str = env!("CARGO_MANIFEST_DIR");

/// A path from a crate's root, such as `["bucket", "client"]`.
type Module = Vec<String>;
/// What each thing depends on.
type Graph<T> = BTreeMap<T, BTreeSet<T>>;

/// The words and the punctuation that paths and items are made of, without comments and literals.
fn tokens(code: &str) -> Vec<&str> {
    static TOKEN: LazyLock<Regex> = LazyLock::new(|| {
        let ignored = r##"//.*|(?s:b?r#".*?"#|b?r".*?"|"(?:\\.|[^"\\])*")|b?'(?:\\.[^']*|[^'\\])'|pub\([^)]*\)"##;
        Regex::new(&format!(r"{ignored}|(#\[cfg\(test\)\]|::|\w+|[{{}};,*])")).unwrap()
    });
    TOKEN.captures_iter(code).filter_map(|found| Some(found.get(1)?.as_str())).collect()
}

/// What follows the item that `tokens` begins with.
fn after_item<'a>(tokens: &'a [&'a str]) -> &'a [&'a str] {
    let mut depth = 0;
    let end = tokens.iter().position(|&token| {
        depth += i32::from(token == "{") - i32::from(token == "}");
        depth == 0 && [";", "}"].contains(&token)
    });
    &tokens[end.unwrap() + 1..]
}

/// Adds the paths of one path or `use` tree that goes on from `path`, and returns what follows it.
fn read_tree<'a>(tokens: &'a [&'a str], mut path: Module, paths: &mut BTreeSet<Module>) -> &'a [&'a str] {
    let mut rest = &tokens[1..];
    match tokens[0] {
        "{" => {
            while rest[0] != "}" {
                rest = match rest {
                    [",", rest @ ..] | ["as", _, rest @ ..] => rest,
                    _ => read_tree(rest, path.clone(), paths),
                };
            }
            return &rest[1..];
        }
        "crate" => path.clear(),
        "super" => path.truncate(path.len() - 1),
        "self" => {}
        name => path.push(name.to_owned()),
    }
    if let ["::", rest @ ..] = rest {
        return read_tree(rest, path, paths);
    }
    paths.insert(path);
    rest
}

/// The paths that a file names outside its unit tests, and the modules that it declares in other files.
fn read_file(code: &str, module: &Module) -> (BTreeSet<Module>, Vec<String>) {
    let (mut paths, mut children) = (BTreeSet::new(), Vec::new());
    // For each open brace, the name of the inline module that it begins.
    let mut braces: Vec<Option<String>> = Vec::new();
    let tokens = tokens(code);
    let mut rest = &tokens[..];
    while !rest.is_empty() {
        match rest {
            ["#[cfg(test)]", ..] => {
                rest = after_item(rest);
                continue;
            }
            ["crate" | "super" | "self", "::", ..] => {
                let here = module.iter().chain(braces.iter().flatten()).cloned().collect();
                rest = read_tree(rest, here, &mut paths);
                continue;
            }
            ["mod", name, ";", ..] => children.push(name.to_string()),
            ["mod", name, "{", ..] => {
                braces.push(Some(name.to_string()));
                rest = &rest[2..];
            }
            ["{", ..] => braces.push(None),
            ["}", ..] => drop(braces.pop().expect("braces are in pairs")),
            _ => {}
        }
        rest = &rest[1..];
    }
    (paths, children)
}

/// A file depends on its children, and on each file that a path of its own leads into. So whoever imports a re-export
/// depends on the file that re-exports it, and through that on the one that defines it.
fn imports(code_of: impl Fn(&Module) -> String) -> Graph<Module> {
    let mut named = Graph::new();
    let mut unread = vec![Module::new()];
    while let Some(module) = unread.pop() {
        let (mut paths, children) = read_file(&code_of(&module), &module);
        let children = children.into_iter().map(|child| [&module[..], &[child]].concat());
        unread.extend(children.clone());
        paths.extend(children);
        named.insert(module, paths);
    }
    let file_of = |path: &Module| named.keys().rfind(|module| path.starts_with(module)).unwrap().clone();
    let files = |(module, paths): (&Module, &BTreeSet<Module>)| {
        (module.clone(), paths.iter().map(file_of).filter(|file| file != module).collect())
    };
    named.iter().map(files).collect()
}

fn code_in(folder: &Path, module: &Module) -> String {
    let path = folder.join("src").join(module.join("/"));
    let files = if module.is_empty() {
        vec![path.join("lib.rs")]
    } else {
        vec![path.with_extension("rs"), path.join("mod.rs")]
    };
    files.iter().find_map(|file| fs::read_to_string(file).ok()).unwrap_or_else(|| panic!("none of {files:?} exists"))
}

/// The shortest chain of dependencies from `start` to something that `is_end` accepts.
fn chain<'a, T: Ord>(graph: &'a Graph<T>, start: &'a T, is_end: impl Fn(&T) -> bool) -> Option<Vec<&'a T>> {
    let mut seen = BTreeSet::new();
    let mut chains = VecDeque::from([vec![start]]);
    while let Some(chain) = chains.pop_front() {
        for next in graph[chain[chain.len() - 1]].iter().filter(|&next| seen.insert(next)) {
            let longer = [&chain[..], &[next]].concat();
            if is_end(next) {
                return Some(longer);
            }
            chains.push_back(longer);
        }
    }
    None
}

/// The shortest circle through each file, as `a -> b -> a`, and each only once.
fn circles(graph: &Graph<Module>) -> Vec<String> {
    let name = |module: &&Module| if module.is_empty() { "crate".to_owned() } else { module.join("::") };
    let mut circles = BTreeMap::new();
    for circle in graph.keys().filter_map(|module| chain(graph, module, |other| other == module)) {
        let members = BTreeSet::from_iter(circle.iter().copied());
        circles.entry(members).or_insert(Vec::from_iter(circle.iter().map(name)).join(" -> "));
    }
    circles.into_values().collect()
}

/// The folders below `crates`.
fn crates() -> Vec<PathBuf> {
    fs::read_dir(Path::new(ROOT).join("crates")).unwrap().map(|entry| entry.unwrap().path()).collect()
}

#[test]
fn no_file_imports_in_a_circle() {
    let mut found = Vec::new();
    for folder in crates().into_iter().chain([ROOT.into()]) {
        let mut graph = imports(|module| code_in(&folder, module));
        if folder.ends_with("crates/graph") {
            // An ONNX operator is written in terms of other operators, so the importer's files count as one.
            let is_importer = |module: &Module| module.first().is_some_and(|name| name == "onnx");
            let inner = Vec::from_iter(graph.extract_if(.., |module, _| is_importer(module)));
            let outside = inner.into_iter().flat_map(|(_, used)| used).filter(|module| !is_importer(module));
            graph.insert(vec!["onnx".to_owned()], outside.collect());
        }
        found.extend(circles(&graph).iter().map(|circle| format!("{}: {circle}", folder.display())));
    }
    assert!(found.is_empty(), "move what these files share into a file of its own:\n{}", found.join("\n"));
}

/// The circles of a small crate, whose `a::x` has this code.
fn circles_with(code: &str) -> Vec<String> {
    circles(&imports(|module| {
        match &*module.join("::") {
            "" => "mod a; mod b; mod c; pub use c::C;",
            "a" => "pub(crate) mod x; mod y; pub use y::Y;",
            "a::x" => code,
            "b" => "use crate::a::x::X;",
            _ => "",
        }
        .to_owned()
    }))
}

#[test]
fn a_circle_is_noticed_however_it_is_spelt() {
    for (code, circle) in [
        ("use super::Y;", "a -> a::x -> a"),
        ("use super::*;", "a -> a::x -> a"),
        ("use crate::a::{self as parent, y::Y};", "a -> a::x -> a"),
        ("use crate::{c::{C as D}, b::{B}};", "a::x -> b -> a::x"),
        ("use self::super::super::b;", "a::x -> b -> a::x"),
        ("fn f() { g('\"', crate::b::h::<u8>(), \"\") }", "a::x -> b -> a::x"),
        ("mod inner { use super::super::Y; }", "a -> a::x -> a"),
        ("#[cfg(test)] mod tests; use super::Y;", "a -> a::x -> a"),
    ] {
        assert_eq!(circles_with(code), [circle], "{code}");
    }
    assert!(circles_with("use crate::C;").contains(&"crate -> a -> a::x -> crate".to_owned()));
}

#[test]
fn siblings_comments_and_unit_tests_make_no_circle() {
    let code = r#"
        //! See [`super::Y`].
        use super::y::Y;
        use crate::c::C;
        pub(in crate::a) const TEXT: &str = "crate::b";
        mod inner { use super::TEXT; }
        #[cfg(test)]
        mod tests { fn f() {} use crate::b::B; }
    "#;
    assert_eq!(circles_with(code), [""; 0]);
}

#[test]
fn a_child_that_imports_from_its_parent_is_noticed() {
    let folder = Path::new(ROOT).join("crates/core");
    let added = |module: &Module| if *module == ["units", "step"] { "use super::WallTime;" } else { "" };
    let graph = imports(|module| code_in(&folder, module) + added(module));
    assert_eq!(circles(&graph), ["units -> units::step -> units"]);
}

/// Every package's dependencies under any features. For our own crates, those of their tests count too.
fn packages() -> Graph<String> {
    let lock: toml::Table = fs::read_to_string(Path::new(ROOT).join("Cargo.lock")).unwrap().parse().unwrap();
    let name = |value: &toml::Value| value.as_str().unwrap().split(' ').next().unwrap().to_owned();
    let mut graph = Graph::new();
    for package in lock["package"].as_array().unwrap() {
        let dependencies = package.get("dependencies").and_then(toml::Value::as_array).into_iter().flatten();
        graph.entry(name(&package["name"])).or_default().extend(dependencies.map(name));
    }
    graph
}

#[test]
fn only_the_trainer_has_burn_beneath_it() {
    let packages = packages();
    for folder in crates() {
        let name = format!("dawnwatch-{}", folder.file_name().unwrap().display());
        let to_burn = chain(&packages, &name, |package| package.split('-').next() == Some("burn"));
        assert_eq!(to_burn.is_some(), name == "dawnwatch-train", "{name}: {to_burn:?}");
    }
}

#[test]
fn train_and_eval_never_depend_on_each_other() {
    let packages = packages();
    for (name, other) in [("dawnwatch-train", "dawnwatch-eval"), ("dawnwatch-eval", "dawnwatch-train")] {
        assert_eq!(chain(&packages, &name.to_owned(), |package| package == other), None);
    }
}
