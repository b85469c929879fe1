//! Gives the crate an `OUT_DIR`, from which a documentation test can find the programs.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
}
