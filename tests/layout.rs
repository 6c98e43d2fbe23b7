//! Keeps imports going one way between the folders of each crate.
//!
//! A folder may import only from those before it in its crate's list. Code under `cfg(test)` or `cfg(doc)` is exempt.
#![cfg(test)]

use std::{
    fs,
    path::{Path, PathBuf},
};

use regex::Regex;

const STATE: &[&str] = &[
    "model",
    "volume",
    "liveness",
    "drain",
    "maintenance",
    "attached",
    "acl",
    "gc",
    "scheduler",
    "command",
    "explain",
    "testing",
];
const ACTORS: &[&str] = &[
    "panics",
    "time",
    "settings",
    "store",
    "csi",
    "host",
    "hooks",
    "nodes",
    "runtime",
    "watchers",
    "supervisor",
    "dry_run",
];
const UNMOOR: &[&str] = &[
    "text", "api", "config", "tls", "wire", "client", "csi", "hooks", "store", "leader", "operator",
    "server", "engine", "nomad", "agent", "sim", "cli",
];

/// Comments and literals, which are dropped, or else one token.
const TOKEN: &str =
    r##"(?s)//[^\n]*|/\*.*?\*/|b?r#".*?"#|b?r"[^"]*"|"(?:\\.|[^"\\])*"|'(?:\\.[^']*|[^'\\])'|(\w+|::|\S)"##;

struct SourceFile {
    /// Relative to the crate's `src`, with `/` between its parts.
    path: String,
    text: String,
}

impl SourceFile {
    fn module(&self) -> Vec<&str> {
        let path = self.path.trim_end_matches(".rs").trim_end_matches("/mod");
        if matches!(path, "lib" | "main") {
            return Vec::new();
        }
        path.split('/').collect()
    }
}

/// What one file refers to. Paths start at the crate root.
#[derive(Default)]
struct Scan<'a> {
    imports: Vec<Vec<&'a str>>,
    test_modules: Vec<Vec<&'a str>>,
    has_glob_export: bool,
}

/// Takes a path or a `use` tree off the front of `tokens`, and returns each path in it.
fn take_paths<'a>(tokens: &mut &[&'a str]) -> Vec<Vec<&'a str>> {
    match **tokens {
        ["{", ..] => {
            let mut paths = Vec::new();
            while let ["{" | ",", rest @ ..] = *tokens {
                *tokens = rest;
                paths.extend(take_paths(tokens));
            }
            tokens.split_off_first();
            paths
        }
        [] | ["}", ..] => Vec::new(),
        [name, "::", ..] => {
            *tokens = &tokens[2..];
            take_paths(tokens).into_iter().map(|rest| [vec![name], rest].concat()).collect()
        }
        [name, "as", _, ..] => {
            *tokens = &tokens[3..];
            vec![vec![name]]
        }
        [name, ..] => {
            *tokens = &tokens[1..];
            vec![vec![name]]
        }
    }
}

/// Takes one item, field or statement off the front of `tokens`.
fn take_item<'t, 'a>(tokens: &mut &'t [&'a str]) -> &'t [&'a str] {
    let mut depth = 0;
    let mut length = 0;
    for &token in *tokens {
        match token {
            "{" | "(" | "[" => depth += 1,
            "}" | ")" | "]" if depth == 0 => break,
            "}" | ")" | "]" => depth -= 1,
            _ => {}
        }
        length += 1;
        if depth == 0 && matches!(token, ";" | "," | "}") {
            break;
        }
    }
    tokens.split_off(..length).unwrap()
}

fn from_root<'a>(module: &[&'a str], path: &[&'a str]) -> Vec<&'a str> {
    let mut resolved = module.to_vec();
    for &name in path {
        match name {
            "crate" => resolved.clear(),
            "super" => drop(resolved.pop()),
            "self" => {}
            name => resolved.push(name),
        }
    }
    resolved
}

fn scan_module<'a>(module: &[&'a str], mut tokens: &[&'a str], scan: &mut Scan<'a>) {
    loop {
        match *tokens {
            [] => return,
            ["#", "[", "cfg", "(", "test" | "doc", ..] | ["#", "[", "cfg", "(", "all", "(", "test", ..] => {
                if let [.., "mod", name, ";"] = *take_item(&mut tokens) {
                    scan.test_modules.push([module, &[name]].concat());
                }
            }
            ["mod", name, "{", ..] => {
                let body = &take_item(&mut tokens)[2..];
                scan_module(&[module, &[name]].concat(), body, scan);
            }
            ["pub", "use", ..] | ["pub", "(", _, ")", "use", ..] => {
                scan.has_glob_export |=
                    tokens.iter().take_while(|token| **token != ";").any(|token| *token == "*");
                tokens = &tokens[1..];
            }
            ["crate" | "super", "::", ..] => {
                scan.imports.extend(take_paths(&mut tokens).iter().map(|path| from_root(module, path)));
            }
            _ => tokens = &tokens[1..],
        }
    }
}

fn scan<'a>(file: &'a SourceFile, token: &Regex) -> Scan<'a> {
    let tokens: Vec<&str> =
        token.captures_iter(&file.text).filter_map(|found| Some(found.get(1)?.as_str())).collect();
    let mut scan = Scan::default();
    scan_module(&file.module(), &tokens, &mut scan);
    scan
}

fn problems_in(file: &SourceFile, scan: &Scan<'_>, order: &[&str]) -> Vec<String> {
    let mut problems = Vec::new();
    if scan.has_glob_export {
        problems.push("has a glob re-export; list the names".into());
    }
    let Some(&folder) = file.module().first() else { return problems };
    if !file.path.contains('/') {
        problems.push("is a loose file; move it into the folder of its subject".into());
        return problems;
    }
    let rank = |folder: &str| order.iter().position(|listed| *listed == folder);
    let Some(own_rank) = rank(folder) else {
        problems.push(format!(
            "is in {folder}/, which is not listed; add it to its crate's list in tests/layout.rs"
        ));
        return problems;
    };
    for import in &scan.imports {
        let path = import.join("::");
        match import.first().and_then(|first| rank(first)) {
            None => problems.push(format!("imports `{path}` through the crate root; name the folder that defines it")),
            Some(rank) if rank > own_rank => problems.push(format!(
                "imports `{path}`, but {}/ comes after {folder}/; move what both need to {folder}/ or an earlier folder",
                order[rank]
            )),
            Some(_) => {}
        }
    }
    problems
}

fn problems(files: &[SourceFile], order: &[&str]) -> Vec<String> {
    let token = Regex::new(TOKEN).unwrap();
    let scans: Vec<Scan<'_>> = files.iter().map(|file| scan(file, &token)).collect();
    let test_modules: Vec<&Vec<&str>> = scans.iter().flat_map(|scan| &scan.test_modules).collect();
    let mut problems = Vec::new();
    for (file, scan) in files.iter().zip(&scans) {
        let module = file.module();
        if test_modules.iter().any(|test_module| module.starts_with(test_module)) {
            continue;
        }
        problems
            .extend(problems_in(file, scan, order).iter().map(|problem| format!("{} {problem}", file.path)));
    }
    problems
}

fn read_sources(src: &Path) -> Vec<SourceFile> {
    let mut files = Vec::new();
    let mut folders = vec![PathBuf::from(src)];
    while let Some(folder) = folders.pop() {
        for entry in fs::read_dir(folder).unwrap() {
            let path = entry.unwrap().path();
            if path.is_dir() {
                folders.push(path);
            } else if path.extension().is_some_and(|extension| extension == "rs") {
                let text = fs::read_to_string(&path).unwrap();
                let path = path.strip_prefix(src).unwrap().to_str().unwrap().replace('\\', "/");
                files.push(SourceFile { path, text });
            }
        }
    }
    files.sort_by(|a, b| a.path.cmp(&b.path));
    files
}

fn check_crate(src: &str, order: &[&str]) {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join(src);
    let problems = problems(&read_sources(&root), order);
    assert!(problems.is_empty(), "in {src}/, whose order is {}:\n{}", order.join(", "), problems.join("\n"));
    for folder in order {
        assert!(
            root.join(folder).is_dir(),
            "{src}/{folder}/ is gone; take it off the list in tests/layout.rs"
        );
    }
}

#[test]
fn imports_go_one_way_in_the_core() {
    check_crate("state/src", STATE);
}

#[test]
fn imports_go_one_way_in_the_actors() {
    check_crate("actors/src", ACTORS);
}

#[test]
fn imports_go_one_way_in_the_main_crate() {
    check_crate("src", UNMOOR);
}

/// With the order kept, these folders cannot reach the scheduler, not even through another folder.
#[test]
fn drains_volumes_and_liveness_come_before_the_scheduler() {
    let scheduler = STATE.iter().position(|folder| *folder == "scheduler").unwrap();
    for folder in ["drain", "volume", "liveness"] {
        assert!(STATE[..scheduler].contains(&folder), "{folder}/ must work without scheduler/; use a port");
    }
}

fn problems_of(path: &str, text: &str) -> Vec<String> {
    problems(&[SourceFile { path: path.into(), text: text.into() }], &["low", "high"])
}

#[test]
fn each_kind_of_breach_is_reported() {
    let later = "high/ comes after low/";
    let cases = [
        ("low/a.rs", "use crate::high::Thing;", later),
        ("low/a.rs", "use crate::{low::{A as B, C}, high::{self},};", later),
        ("low/a.rs", "use super::super::high::Thing;", later),
        ("low/mod.rs", "use super::high;", later),
        ("low/a.rs", "mod b { use super::{super::super::high}; }", later),
        ("low/a.rs", "fn f<'a>() { g('\"', \"//\", crate::high::h::<u8>()) }", later),
        ("low/a.rs", "#[cfg(test)] mod tests {} use crate::high::Thing;", later),
        ("high/a.rs", "use crate::Thing;", "through the crate root"),
        ("high/mod.rs", "use super::*;", "through the crate root"),
        ("high/mod.rs", "pub(crate) use a::{b::*, C};", "glob re-export"),
        ("lib.rs", "pub use high::*;", "glob re-export"),
        ("new/mod.rs", "", "not listed"),
        ("low.rs", "", "loose file"),
    ];
    for (path, text, expected) in cases {
        let problems = problems_of(path, text);
        assert!(matches!(&problems[..], [only] if only.contains(expected)), "{path}: {text}: {problems:?}");
    }
}

#[test]
fn earlier_folders_tests_and_comments_are_allowed() {
    let cases = [
        ("high/a.rs", "use crate::{high::b, low::Thing};"),
        ("low/a/b.rs", "use super::super::Thing;"),
        ("low/mod.rs", "mod inner { use super::*; }"),
        ("low/a.rs", "#[cfg(test)] #[cfg(unix)] mod tests { use crate::high::Thing; }"),
        ("low/a.rs", "/// See [`crate::high`].\nconst A: &str = \"crate::high\";"),
    ];
    for (path, text) in cases {
        assert_eq!(problems_of(path, text), [""; 0], "{path}: {text}");
    }
}
