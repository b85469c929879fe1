//! What release 1 left behind when it was killed in each phase; see `scripts/make-upgrade-fixture.sh`.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use plaitfs_engine::backing::Backing;
use plaitfs_engine::format::listing::{Item, Phase};
use plaitfs_tests::mounts::Image;
use plaitfs_tests::{Cluster, Run, programs};

use crate::backing;
use crate::copies::{copy, plait};

const IMAGE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/fixtures/release-1.ext4.xz");
const OLD: &str = "old 0\nold 1\n";
const ALL: &str = "old 0\nold 1\nnew 0\nnew 1\n";

/// How far the last epoch had come.
#[derive(Debug, PartialEq)]
struct Left {
    phase: Phase,
    text: String,
    /// The new records are in a stage log.
    staged: bool,
    /// A fresh inode is about to take the file's name.
    moving: bool,
}

fn holds(file: &Path, text: &str) -> bool {
    fs::read(file).unwrap().windows(text.len()).any(|window| window == text.as_bytes())
}

fn left_in(cluster: &Cluster) -> Left {
    let file = cluster.main_file("run.log");
    let backing = Backing::open(&cluster[0].backing).unwrap();
    let listing = backing.look(file.metadata().unwrap().ino()).unwrap();
    Left {
        phase: listing.head().unwrap().phase,
        text: fs::read_to_string(file).unwrap(),
        staged: backing::entries(cluster, "stage").iter().any(|log| holds(log, "new 0\nnew 1\n")),
        moving: listing.items.iter().any(|item| matches!(item, Item::Swap(_))),
    }
}

#[test]
fn what_release_1_left_in_any_phase_is_recovered() {
    let writing = Phase::Writing { written: OLD.len() as u64 };
    let fixtures = [
        ("journaled", Phase::Done, OLD, false, ALL),
        ("staged", Phase::Done, OLD, true, ALL),
        ("decided", writing, OLD, true, ALL),
        ("written", writing, ALL, true, ALL),
        ("done", Phase::Done, ALL, true, ALL),
        ("truncating", writing, ALL, true, OLD),
        ("moving", writing, ALL, true, OLD),
        ("resting", Phase::Resting, ALL, false, ALL),
    ];
    let mut cluster = Cluster::of(2).config("journal.max_size = '8MiB'").local_backing().prepare();
    let image = Image::mount(&cluster, &format!("xz -dc {IMAGE:?} > image"));
    for (name, phase, text, staged, recovered) in fixtures {
        for (number, rank) in cluster.ranks.iter_mut().enumerate() {
            rank.backing = image.path.join(name).join("backing");
            rank.journal = image.path.join(name).join(format!("journal{number}"));
        }
        let expected = Left { phase, text: text.into(), staged, moving: name == "moving" };
        assert_eq!(left_in(&cluster), expected, "{name}");
        for number in (0..2).filter(|_| phase != Phase::Resting) {
            backing::recover(&cluster, number).succeeds();
        }
        let file = cluster.main_file("run.log");
        assert_eq!(fs::read_to_string(&file).unwrap(), recovered, "{name}");
        backing::gc(&cluster).args(["--forget", "all"]).succeeds();
        backing::assert_tidy(&cluster);
        assert_eq!(backing::lost(&cluster), "", "{name}");

        cluster[0].start();
        cluster[0].append("run.log", "next\n");
        let mut take = cluster.command(programs::plait());
        assert_eq!(
            take.arg("take").arg(cluster[0].path("run.log")).succeeds(),
            "old 1\n",
            "{name}"
        );
        cluster[0].unmount();
        assert_eq!(fs::read_to_string(&file).unwrap(), format!("{recovered}next\n"), "{name}");
        let verdict = cluster.command(programs::plait()).arg("verify").arg(&file).succeeds();
        let sound = format!("{} sound records, 0 damaged", recovered.lines().count() + 1);
        assert!(verdict.contains(&sound) && verdict.lines().count() == 1, "{name}: {verdict}");
    }
}

#[test]
fn a_copy_of_what_release_1_left_keeps_its_history_and_its_pointer() {
    let mut cluster = Cluster::of(1).local_backing().prepare();
    let image = Image::mount(&cluster, &format!("xz -dc {IMAGE:?} > image"));
    for name in ["resting", "done", "decided"] {
        let original = image.path.join(name).join("backing");
        let before = plait(&cluster, "log --json", original.join("run.log"));
        assert!(before.contains("old 1"), "{name}: {before}");
        cluster.ranks[0].backing = copy(&cluster, "cp -a \"$0\" copy", &original);
        assert_eq!(plait(&cluster, "log --json", cluster.main_file("run.log")), before, "{name}");
        cluster[0].start();
        assert_eq!(plait(&cluster, "log --json", cluster[0].path("run.log")), before, "{name}");
        assert_eq!(plait(&cluster, "take", cluster[0].path("run.log")), "old 1\n", "{name}");
        cluster[0].append("run.log", "next\n");
        cluster[0].unmount();
        let sound = format!("{} sound records, 0 damaged", before.lines().count() + 1);
        let verdict = plait(&cluster, "verify", cluster.main_file("run.log"));
        assert!(verdict.contains(&sound), "{name}: {verdict}");
    }
}
