//! The manual's `console` examples do what the pages show.

use std::os::unix::fs::symlink;

use plaitfs_tests::{Cluster, Run, programs};

#[test]
fn every_example_prints_what_the_page_shows() {
    let page = [
        include_str!("../../../docs/logs.md"),
        include_str!("../../../docs/results.md"),
        include_str!("../../../docs/queue.md"),
        include_str!("../../../docs/semantics.md"),
        include_str!("../../../docs/internals/posix.md"),
        include_str!("../../../docs/internals/sharing.md"),
    ]
    .concat();
    let examples: Vec<&str> =
        page.split("```console\n").skip(1).filter_map(|rest| rest.split("```").next()).collect();
    assert!(examples.len() >= 10);
    let cluster = Cluster::of(2).start();
    for (name, target) in [
        ("a", &cluster[0].mountpoint),
        ("b", &cluster[1].mountpoint),
        ("backing", &cluster[0].backing),
    ] {
        symlink(target, cluster.root().join(name)).unwrap();
    }
    for example in examples {
        let (mut script, mut expected) =
            (String::from("rm -f a/*\nplait() { \"$PLAIT\" \"$@\"; }\n"), String::new());
        for line in example.split_inclusive('\n') {
            match line.strip_prefix("$ ").or(line.strip_prefix("> ")) {
                Some(command) => script += command,
                None => expected += line,
            }
        }
        let printed = cluster
            .command("bash")
            .args(["-ec", &script])
            .env("PLAIT", programs::plait())
            .succeeds();
        assert_eq!(printed, expected, "in\n{example}");
    }
}
