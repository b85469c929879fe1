//! Compiles this crate a second time, as the shared library that `plait` carries inside itself.
//! Cargo can neither embed a `cdylib` nor install one.

use std::env::{var, var_os};
use std::path::PathBuf;
use std::process::Command;

fn main() {
    println!("cargo::rerun-if-changed=src");
    println!("cargo::rustc-check-cfg=cfg(preloaded)");
    let mut rustc = Command::new(var_os("RUSTC").unwrap());
    rustc.args(["src/lib.rs", "--crate-name=plait_preload", "--crate-type=cdylib"]);
    rustc.args(["--edition=2024", "--cfg=preloaded", "--target", &var("TARGET").unwrap()]);
    rustc.args(["-Copt-level=3", "-Clto", "-Cpanic=abort", "-Cstrip=debuginfo"]);
    // A thread that is cancelled inside `write` unwinds through the library.
    rustc.args(["-Cforce-unwind-tables", "-Clink-arg=-Wl,-z,defs"]);
    rustc.args(var("RUSTC_LINKER").map(|linker| format!("-Clinker={linker}")));
    rustc.arg("-o").arg(PathBuf::from(var_os("OUT_DIR").unwrap()).join("preload.so"));
    assert!(rustc.status().unwrap().success(), "{rustc:?} failed");
}
