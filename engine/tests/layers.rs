//! The shape of `src`, which the compiler does not hold us to.

use std::path::Path;

/// Each may use only those before it.
const LAYERS: &str = "ids stamp calendar error clock settings losses format store backing catalog journal history bp \
    pointer epoch wire command access runtime report operations stage peers env builder owner member editor \
    sizes releases sharing protocol fixtures";

/// The top module, path and code of each source file.
fn sources() -> impl Iterator<Item = (String, String, String)> {
    let src = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let files = walkdir::WalkDir::new(&src).into_iter().map(Result::unwrap);
    files.filter(|file| file.file_type().is_file() && file.file_name() != "lib.rs").map(
        move |file| {
            let path = file.path().strip_prefix(&src).unwrap().to_str().unwrap().to_owned();
            let text = std::fs::read_to_string(file.path()).unwrap();
            let code = text.lines().filter(|line| !line.trim_start().starts_with("//")).collect();
            (path.split(['/', '.']).next().unwrap().to_owned(), path, code)
        },
    )
}

#[test]
fn modules_form_no_cycle() {
    let layer = |name: &str| LAYERS.split_whitespace().position(|layer| layer == name);
    for (module, path, code) in sources() {
        let own = layer(&module).unwrap_or_else(|| panic!("{module} has no place in LAYERS"));
        for rest in code.split("crate::").skip(1) {
            let end = if rest.starts_with('{') { rest.find('}') } else { rest.find([':', ';']) };
            for used in rest[..end.unwrap()].split(|letter: char| !letter.is_alphanumeric()) {
                assert!(layer(used) <= Some(own), "{path} uses {used}");
            }
        }
    }
}

#[test]
fn the_only_cell_is_the_runtimes() {
    let with_cells: Vec<_> =
        sources().filter(|(.., code)| code.contains("std::cell")).map(|it| it.1).collect();
    assert_eq!(with_cells, ["runtime/sync.rs"]);
}
