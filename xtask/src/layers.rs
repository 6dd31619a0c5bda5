//! Each module imports only from the layers before its own.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use syn::visit::{self, Visit};
use syn::{ItemMod, ItemUse, UseTree};
use xshell::{Shell, cmd};

/// Each crate's modules, lowest first. Those on one line may use each other.
const CRATES: [(&str, &[&str]); 2] = [
    ("kernels-gpu/src", &["isa emulator", "abi", "tile", "recurrence", "ops", "entry"]),
    (
        "host/src",
        &[
            "runtime::error runtime::lock",
            "runtime::driver",
            "runtime::device",
            "runtime::memory runtime::timeline",
            "runtime::stream",
            "runtime::tensor",
            "runtime::plan",
            "cache",
            "recurrence",
            "gemm rowwise",
            "ssd",
            "delta",
            "conv",
            "norm",
            "fp8",
            "dense",
            "tokens",
            "mixer",
            "checkpoint",
            "generate",
            "harness",
        ],
    ),
];

type Segments = Vec<String>;

pub fn check(sh: &Shell) -> Result<()> {
    let mut problems = Vec::new();
    for (folder, layers) in CRATES {
        let root = sh.read_file(Path::new(folder).join("lib.rs"))?;
        for file in cmd!(sh, "find {folder} -name *.rs -not -path */bin/*").quiet().read()?.lines()
        {
            let module = file[folder.len() + 1..].trim_end_matches(".rs").trim_end_matches("/mod");
            let found = upward(layers, &root, &module.replace('/', "::"), &sh.read_file(file)?);
            problems.extend(
                found.context(file.to_owned())?.iter().map(|path| format!("{file} imports {path}")),
            );
        }
    }
    ensure!(problems.is_empty(), "imports go against the layers:\n{}", problems.join("\n"));
    Ok(())
}

/// The paths in a module's source that lead to a later layer. `root` is the crate's own source.
fn upward(layers: &[&str], root: &str, module: &str, source: &str) -> Result<Vec<String>> {
    let rank = |path: &str| {
        let holds = |name: &str| path == name || path.starts_with(&format!("{name}::"));
        layers.iter().position(|layer| layer.split(' ').any(holds))
    };
    if ["lib", "runtime"].contains(&module) || module.ends_with("::tests") {
        return Ok(Vec::new());
    }
    let own = rank(module).context("it is in no layer")?;
    let exported = paths_in(root)?;
    let absolute = |path: Segments| {
        let (base, ups) = (
            module.split("::").map(String::from),
            path.iter().take_while(|part| *part == "super").count(),
        );
        match (path[0].as_str(), path.get(1)) {
            ("crate", Some(name)) => {
                let source = exported.iter().find(|own| own.len() > 1 && own.last() == Some(name));
                Some(source.map_or(&path[1..], Vec::as_slice).join("::"))
            }
            ("super", _) => {
                let kept = base.clone().count().saturating_sub(ups);
                Some(
                    base.take(kept)
                        .chain(path[ups..].iter().cloned())
                        .collect::<Segments>()
                        .join("::"),
                )
            }
            _ => None,
        }
    };
    Ok(paths_in(source)?
        .into_iter()
        .filter_map(absolute)
        .filter(|path| rank(path) > Some(own))
        .collect())
}

fn paths_in(source: &str) -> Result<Vec<Segments>> {
    let mut paths = Paths::default();
    paths.visit_file(&syn::parse_file(source)?);
    Ok(paths.0)
}

#[derive(Default)]
struct Paths(Vec<Segments>);

impl Paths {
    fn add(&mut self, mut prefix: Segments, tree: &UseTree) {
        match tree {
            UseTree::Path(path) => {
                prefix.push(path.ident.to_string());
                return self.add(prefix, &path.tree);
            }
            UseTree::Group(group) => {
                return group.items.iter().for_each(|tree| self.add(prefix.clone(), tree));
            }
            UseTree::Name(name) => prefix.push(name.ident.to_string()),
            UseTree::Rename(rename) => prefix.push(rename.ident.to_string()),
            UseTree::Glob(_) => {}
        }
        self.0.push(prefix);
    }
}

impl Visit<'_> for Paths {
    fn visit_item_use(&mut self, item: &ItemUse) {
        self.add(Vec::new(), &item.tree);
    }

    fn visit_path(&mut self, path: &syn::Path) {
        self.0.push(path.segments.iter().map(|segment| segment.ident.to_string()).collect());
        visit::visit_path(self, path);
    }

    fn visit_item_mod(&mut self, item: &ItemMod) {
        if item.ident != "tests" {
            visit::visit_item_mod(self, item);
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_later_layer_is_found_however_it_is_named() {
        let upward = |source| {
            super::upward(&["a", "b", "c"], "pub use c::Late;", "b::inner", source).unwrap()
        };
        assert_eq!(
            upward("use crate::{a::X, b::Y}; use super::Z; /// [crate::c]\nfn f() {}"),
            [""; 0]
        );
        assert_eq!(upward("use crate::{a, c::{X}}; use crate::Late;"), ["c::X", "c::Late"]);
        assert_eq!(upward("fn f() { super::super::c::g() }"), ["c::g"]);
    }
}
