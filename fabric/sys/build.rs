//! Binds the installed libfabric. Most of its API is `static inline`, so bindgen writes C wrappers.

use std::{env, error::Error, path::PathBuf};

fn main() -> Result<(), Box<dyn Error>> {
    let library = pkg_config::Config::new()
        .atleast_version("1.17")
        .probe("libfabric")
        .map_err(|error| format!("install libfabric-dev 1.17 or later and pkg-config: {error}"))?;
    let out = PathBuf::from(env::var("OUT_DIR")?);
    let wrappers = out.join("wrappers.c");

    bindgen::builder()
        .header("wrapper.h")
        .clang_args(library.include_paths.iter().map(|path| format!("-I{}", path.display())))
        .allowlist_function("fi_(getinfo|freeinfo|dupinfo|version|strerror|close|control)")
        .allowlist_function("fi_(fabric|domain|endpoint|ep_bind|enable|getname|trywait|send|recv)")
        .allowlist_function("fi_av_(open|insert|remove|straddr)|fi_cq_(open|read|readerr)")
        .allowlist_function("fi_mr_(reg|desc|bind|enable)|fi_wait|fi_wait_open")
        .allowlist_type("fi_cq_msg_entry|fi_context2")
        .allowlist_var("FI_.*")
        .prepend_enum_name(false)
        .derive_default(true)
        .layout_tests(false)
        .generate_comments(false)
        .wrap_unsafe_ops(true)
        .wrap_static_fns(true)
        .wrap_static_fns_path(&wrappers)
        .parse_callbacks(Box::new(bindgen::CargoCallbacks::new()))
        .generate()?
        .write_to_file(out.join("bindings.rs"))?;

    cc::Build::new()
        .file(wrappers)
        .include(env::var("CARGO_MANIFEST_DIR")?)
        .includes(&library.include_paths)
        .warnings(false)
        .try_compile("plaitfs_libfabric_wrappers")?;
    Ok(())
}
