//! Paths from a frame cannot lead out of the backing.

use std::fs;
use std::os::unix::fs::symlink;

use super::{Backing, Op};
use crate::format::layout::{Name, TEMP};

#[test]
fn a_move_follows_neither_dot_dot_nor_a_symlink() {
    for path in ["../outside/file", "link/file", "/outside/file"] {
        let root = tempfile::tempdir().unwrap();
        let [inside, outside] = ["inside", "outside"].map(|name| root.path().join(name));
        [&inside, &outside].into_iter().for_each(|dir| fs::create_dir(dir).unwrap());
        let backing = Backing::create(&inside).unwrap();
        let [old, swap] = ["old", "swap"].map(|name| Name::top(TEMP).join(name));
        symlink(&outside, inside.join("link")).unwrap();
        fs::write(outside.join("file"), "untouched").unwrap();
        fs::hard_link(outside.join("file"), inside.join(old.to_string())).unwrap();
        fs::write(inside.join(swap.to_string()), "fresh").unwrap();

        let path = path.replace(
            "/outside",
            if path.starts_with('/') { outside.to_str().unwrap() } else { "/outside" },
        );
        let inode = backing.stat(&old).unwrap().inode;
        backing.perform(&Op::Replace { swap, inode, path: path.into_bytes() }).unwrap_err();
        assert_eq!(fs::read_to_string(outside.join("file")).unwrap(), "untouched");
    }
}
