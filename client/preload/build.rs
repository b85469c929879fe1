//! Compiles this crate a second time, as the shared library that `plait` carries inside itself.
//! Cargo can neither embed a `cdylib` nor install one.

use std::env::var;
use std::process::Command;

fn compile(args: &[&str]) {
    let mut rustc = Command::new(var("RUSTC").unwrap());
    rustc.args(args).args(["--edition=2024", "--target", &var("TARGET").unwrap()]);
    rustc.args(["-Copt-level=3", "-Clto", "-Cpanic=abort", "-Cstrip=debuginfo"]);
    // A thread that is cancelled inside `write` unwinds through the library.
    rustc.args(["-Cforce-unwind-tables", "-Clink-arg=-Wl,-z,defs"]);
    // On aarch64 the compiler's own routines, which are linked after libc, may need it too.
    rustc.arg("-Clink-arg=-lc");
    rustc.args(var("RUSTC_LINKER").map(|linker| format!("-Clinker={linker}")));
    assert!(rustc.status().unwrap().success(), "{rustc:?} failed");
}

fn main() {
    println!("cargo::rerun-if-changed=src");
    println!("cargo::rerun-if-changed={}", plaitfs_lanes::SOURCE.trim_end_matches("/lib.rs"));
    println!("cargo::rustc-check-cfg=cfg(preloaded)");
    let out = var("OUT_DIR").unwrap();
    let (lanes, library) = (format!("{out}/libplaitfs_lanes.rlib"), format!("{out}/preload.so"));
    let source = plaitfs_lanes::SOURCE;
    compile(&[source, "--crate-name=plaitfs_lanes", "--crate-type=rlib", "-o", &lanes]);
    compile(&[
        "src/lib.rs",
        "--crate-name=plait_preload",
        "--crate-type=cdylib",
        "--cfg=preloaded",
        // A program that is linked with it then loads no second copy under `plait exec`.
        "-Clink-arg=-Wl,-soname,libplait.so",
        // glibc's stdio tables point into it, so it must outlast a plugin that has loaded it.
        "-Clink-arg=-Wl,-z,nodelete",
        &format!("--extern=plaitfs_lanes={lanes}"),
        "-o",
        &library,
    ]);
}
