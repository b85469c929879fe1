use std::os::unix::fs::FileExt;

use plaitfs_engine::history::{Fault, MAX_FINDINGS, Verdict};

use crate::sample::Sample;

/// The bounds, fault and task of each finding.
fn findings(verdict: &Verdict) -> Vec<(u64, u64, Fault, Option<u32>)> {
    let findings = verdict.findings.iter().map(|finding| {
        let task = finding.writer.as_ref().and_then(|by| by.author.writer.task);
        (finding.bytes.start, finding.bytes.end, finding.fault, task)
    });
    findings.collect()
}

#[test]
fn damaged_ranges_are_named_with_their_writers() {
    let mut sample = Sample::new();
    sample.append([(0, "aaaa"), (1, "bbbb"), (1, "cccc"), (2, "dddd"), (3, "eeee"), (4, "ffff")]);
    sample.main.write_all_at(b"???????", 6).unwrap();
    sample.main.set_len(22).unwrap();
    let verdict = sample.history().verify(&drop).unwrap();
    let (changed, missing) = (Fault::Changed, Fault::Missing);
    assert_eq!(
        findings(&verdict),
        [(4, 12, changed, Some(1)), (12, 16, changed, Some(2)), (22, 24, missing, Some(4))]
    );
    assert_eq!((verdict.sound_records, verdict.damaged_records), (2, 4));
}

#[test]
fn overwritten_and_foreign_bytes_are_counted_and_are_not_damage() {
    let mut sample = Sample::new();
    sample.append_from_outside(b"header");
    sample.append([(0, "aaaa"), (1, "bbbb")]);
    sample.overwrite(7, 1);
    let verdict = sample.history().verify(&drop).unwrap();
    assert!(verdict.is_sound());
    assert_eq!((verdict.sound_records, verdict.foreign_bytes, verdict.edited_bytes), (1, 6, 4));
}

#[test]
fn a_file_with_no_index_is_not_called_sound() {
    let mut sample = Sample::new();
    sample.append([(0, "aaaa")]);
    std::fs::remove_file(sample.index_path()).unwrap();
    let verdict = sample.history().verify(&drop).unwrap();
    assert!(verdict.lacks_index && !verdict.is_sound());
}

#[test]
fn a_record_that_two_threads_share_is_checked_once() {
    let mut sample = Sample::new();
    sample.append([(0, vec![1; 700_000]), (1, vec![2; 900_000]), (2, vec![3; 700_000])]);
    sample.main.write_all_at(b"?", 1_599_999).unwrap();
    let verdict = sample.history().verify(&drop).unwrap();
    assert_eq!(findings(&verdict), [(700_000, 1_600_000, Fault::Changed, Some(1))]);
    assert_eq!(verdict.sound_records, 2);
}

#[test]
fn findings_past_the_limit_are_counted() {
    let (mut sample, count) = (Sample::new(), MAX_FINDINGS + 10);
    sample.append((0..count as u32).map(|number| (number % 2, "x")));
    sample.main.write_all_at(&vec![0; count], 0).unwrap();
    let verdict = sample.history().verify(&drop).unwrap();
    assert_eq!((verdict.findings.len(), verdict.unlisted), (MAX_FINDINGS, 10));
}

#[test]
fn an_overwrite_during_the_check_is_not_taken_for_damage() {
    let mut sample = Sample::new();
    sample.append([(0, "aaaa")]);
    let history = sample.history();
    sample.overwrite(1, 1);
    assert!(history.verify(&drop).unwrap_err().to_string().contains("meanwhile"));
}
