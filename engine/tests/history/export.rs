//! Every arrangement is read back by ADIOS2 itself.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use plaitfs_engine::bp::{Arrangement, NONE, export};
use serde::Deserialize;

use crate::sample::{By, RANKS, Sample, TASKS};

#[derive(Deserialize)]
struct Export {
    attributes: BTreeMap<String, String>,
    /// Whether a plain `read("payload")` gave the main file.
    whole: bool,
    steps: Vec<Vec<Block>>,
}

#[derive(Deserialize)]
struct Block {
    subfile: u32,
    rows: Vec<Row>,
}

#[derive(Debug, Deserialize)]
struct Row {
    offset: usize,
    length: usize,
    rank: u32,
    task: u32,
    epoch: u64,
    timestamp_ns: i64,
}

fn out_of(sample: &Sample) -> PathBuf {
    sample.dir.path().join("out.bp")
}

fn round_trip(sample: &Sample, steps: bool, subfiles: Option<u32>) -> Export {
    export(&sample.history(), &out_of(sample), Arrangement { steps, subfiles }, &drop).unwrap();
    let python = Path::new(env!("CARGO_TARGET_TMPDIR")).join("../python-tools/bin/python");
    let output = Command::new(python)
        .arg(concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/python/read_export.py"))
        .args([&out_of(sample), &sample.path])
        .output()
        .expect("`scripts/install-deps.sh test` has installed adios2");
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let export: Export = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!(export.attributes["source"], "job.log");
    for row in export.steps.iter().flatten().flat_map(|block| &block.rows) {
        for by in [sample.model[row.offset], sample.model[row.offset + row.length - 1]] {
            let By::Task(task, time) = by else {
                assert_eq!((row.rank, row.task, row.epoch), (NONE, NONE, 0));
                continue;
            };
            let host = &export.attributes[&format!("ranks/{}/host", row.rank)];
            assert_eq!(*host, format!("node{}", task % RANKS));
            let task = if task + 1 < TASKS { task } else { NONE };
            assert_eq!((row.task, row.timestamp_ns), (task, time), "{row:?}");
        }
    }
    export
}

/// Four epochs with all byte values, absent ranks, edits and foreign bytes.
fn varied() -> Sample {
    let mut sample = Sample::new();
    sample.time = 1_900_000_000_000_000_000;
    sample.append_from_outside(b"header\n");
    sample.append((0..256).map(|number| (number % TASKS, vec![number as u8; 1 + number as usize])));
    sample.append([(2, "only one rank\n")]);
    sample.state.epoch.0 += 10;
    sample.append([(1, vec![200; 1_200_000]), (0, vec![1; 10]), (1, vec![2; 10])]);
    sample.truncate(sample.len() - 3);
    sample.overwrite(1000, 70);
    sample.append([(5, "last\n"), (0, "lines\n")]);
    sample
}

fn subfile_names(sample: &Sample) -> Vec<String> {
    let entries = fs::read_dir(sample.dir.path().join("out.bp.dir")).unwrap();
    let mut names: Vec<_> =
        entries.map(|e| e.unwrap().file_name().into_string().unwrap()).collect();
    names.sort();
    names
}

#[test]
fn by_default_the_payload_is_the_main_file() {
    let export = round_trip(&varied(), false, None);
    assert!(export.whole);
    assert_eq!(export.steps.iter().map(Vec::len).collect::<Vec<_>>(), [1]);
}

#[test]
fn steps_are_epochs_and_blocks_are_ranks() {
    let export = round_trip(&varied(), true, None);
    assert_eq!(export.steps.iter().map(Vec::len).collect::<Vec<_>>(), [4, 1, 2, 2]);
    for (step, epoch) in export.steps.iter().zip([1, 2, 13, 14]) {
        for Block { rows, subfile } in step {
            assert!(*subfile == 0 && rows.iter().all(|row| row.rank == rows[0].rank));
            assert!(rows.iter().all(|row| row.epoch == epoch || row.rank == NONE));
        }
    }
}

#[test]
fn each_rank_keeps_to_one_subfile() {
    let sample = varied();
    let export = round_trip(&sample, true, Some(2));
    assert!(export.steps.iter().flatten().all(|block| block.subfile == block.rows[0].rank % 2));
    assert_eq!(subfile_names(&sample), ["out.bp.0", "out.bp.1"]);
}

#[test]
fn subfiles_without_steps_share_the_whole_arrays() {
    let mut sample = Sample::new();
    sample.append((0..300).map(|number| (number % TASKS, [number as u8; 10])));
    let export = round_trip(&sample, false, Some(3));
    let shares = export.steps[0].iter().map(|block| (block.subfile, block.rows.len()));
    assert_eq!(shares.collect::<Vec<_>>(), [(0, 100), (1, 100), (2, 100)]);
    assert!(export.whole);
}

#[test]
fn a_later_export_replaces_all_of_an_earlier_one() {
    let sample = varied();
    assert!(round_trip(&sample, false, Some(9)).whole);
    export(
        &sample.history(),
        &out_of(&sample),
        Arrangement { steps: true, subfiles: Some(1) },
        &drop,
    )
    .unwrap();
    assert_eq!(subfile_names(&sample), ["out.bp.0"]);
}

#[test]
fn an_empty_file_exports_its_attributes() {
    assert!(round_trip(&Sample::new(), true, None).steps.is_empty());
}

#[test]
fn a_refused_or_failed_export_changes_nothing() {
    let mut sample = varied();
    let (history, contents) = (sample.history(), fs::read(&sample.path).unwrap());
    let other = sample.dir.path().join("thesis.txt");
    fs::write(&other, "precious").unwrap();
    let refusal =
        |out: &Path| export(&history, out, Arrangement::default(), &drop).unwrap_err().to_string();
    assert!(refusal(&sample.path).contains("not an earlier export"));
    assert!(refusal(&other).contains("not an earlier export"));
    assert!(refusal(&sample.dir.path().join("out.h5")).contains("another format"));
    assert!(
        fs::read(&sample.path).unwrap() == contents && fs::read(&other).unwrap() == b"precious"
    );
    sample.overwrite(10, 1);
    assert!(refusal(&out_of(&sample)).contains("meanwhile"));
    assert_eq!(fs::read_dir(sample.dir.path()).unwrap().count(), 3);
}
