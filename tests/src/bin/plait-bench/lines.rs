//! Logs as people write them: from C and bash, and by what they would use without plaitfs.

use std::fs;
use std::io::{Read, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, Stdio};
use std::time::Duration;

use plaitfs_tests::{Cluster, Run, bypass};

use crate::job::WRITERS;
use crate::measure::{Effort, HOUR, fresh_name, median, ranks, timed};
use crate::table::{Table, Target};

const LINE: usize = 100;
/// As `lines.c`, with the same arguments.
const ECHO: &str = r#"printf -v dots '%070d' 0; dots=${dots//0/.}; echo; read -r; exec >> "$1"
for ((n = 1000000000; n < 1000000000 + $3; n++)); do echo "0000000000000000 $2 ${n:1} $dots"; done
sync "$1""#;

#[derive(Clone, Copy, PartialEq)]
enum Way {
    Bypass,
    Mount,
    /// To one file in the backing, each writer through its own client.
    Direct,
    /// The same, to a file for each writer, which the first then merges.
    SortParts,
}

#[derive(Clone, Copy)]
struct Side {
    name: &'static str,
    way: Way,
    /// `echo`, or what `lines.c` takes.
    calls: &'static str,
    /// Of each writer.
    count: usize,
}

/// A backing, and how many lines in all take each side of [`peers`] about a second there.
pub struct Backing {
    description: &'static str,
    is_local: bool,
    lines: [usize; 5],
}

pub const LOCAL: Backing = Backing {
    description: "the local disk, which serves one node only",
    is_local: true,
    lines: [1_000_000, 60_000, 400_000, 200_000, 1_000_000],
};
pub const NFS: Backing = Backing {
    description: "NFS 4.2, with a client for each writer. Server and clients are real, in one **emulated** machine",
    is_local: false,
    lines: [20_000, 2000, 20_000, 120, 20_000],
};
pub const CEPH: Backing = Backing {
    description: "CephFS, with a `ceph-fuse` client for each writer",
    is_local: false,
    lines: [400_000, 40_000, 400, 120, 10_000],
};

impl Side {
    fn start(self, cluster: &Cluster, writer: usize, file: &Path) -> Child {
        let words: &[&str] = match self.calls {
            "echo" => &["bash", "-c", ECHO, "echo"],
            _ => &["./lines", self.calls],
        };
        let mut command = match self.way {
            Way::Bypass => bypass::command(cluster, words[0]),
            _ => cluster.command(words[0]),
        };
        command.args(&words[1..]).arg(file).args([writer, self.count].map(|n| n.to_string()));
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap()
    }

    /// The time from before the opens until the result is synced, and the share of its lines that are sound.
    fn run(self, cluster: &Cluster) -> (Duration, f64) {
        let name = fresh_name();
        let parts: Vec<_> = (0..WRITERS).map(|writer| format!("{name}.part{writer}")).collect();
        let file_of = |writer: usize| -> PathBuf {
            match self.way {
                Way::Bypass | Way::Mount => cluster[writer].path(&name),
                Way::Direct => cluster[writer].backing.join(&name),
                Way::SortParts => cluster[writer].backing.join(&parts[writer]),
            }
        };
        let bypassed = || cluster[0].status().counters.bypassed_records;
        let before = (self.way == Way::Bypass).then(bypassed);
        let mut writers: Vec<_> =
            (0..WRITERS).map(|writer| self.start(cluster, writer, &file_of(writer))).collect();
        for writer in &mut writers {
            writer.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
        }
        let time = timed(|| {
            writers.iter().for_each(|it| it.stdin.as_ref().unwrap().write_all(b"\n").unwrap());
            assert!(writers.iter_mut().all(|writer| writer.wait().unwrap().success()));
            if self.way == Way::SortParts {
                let mut sort = cluster.command("sort");
                sort.args(["-m", "-o", &name]).args(&parts).current_dir(&cluster[0].backing);
                assert!(sort.status().unwrap().success());
                fs::File::open(cluster.main_file(&name)).unwrap().sync_all().unwrap();
            }
        });
        assert!(before.is_none_or(|before| bypassed() > before), "{} missed it", self.name);

        let text = fs::read(cluster.main_file(&name)).unwrap();
        let (sound, all) = (sound_lines(&text), WRITERS * self.count);
        let is_exact = sound == all && text.len() == all * LINE;
        assert!(is_exact || self.way == Way::Direct, "{}: {sound} of {all} lines", self.name);
        fs::remove_file(file_of(0).with_file_name(&name)).unwrap();
        if self.way == Way::SortParts {
            parts.iter().for_each(|part| fs::remove_file(cluster.main_file(part)).unwrap());
        }
        (time, sound as f64 / all as f64)
    }
}

/// Counts the lines that are whole, and later than the last such of their writer.
fn sound_lines(text: &[u8]) -> usize {
    let mut next = [0; WRITERS];
    let mut follows = |line: &[u8]| {
        let [time, writer, number, dots] =
            str::from_utf8(line).ok()?.split(' ').collect::<Vec<_>>()[..]
        else {
            return None;
        };
        let is_whole = line.len() == LINE && dots.trim_start_matches('.') == "\n";
        time.parse::<u64>().ok().filter(|_| is_whole)?;
        let next = next.get_mut(writer.parse::<usize>().ok()?)?;
        *next = 1 + number.parse::<usize>().ok().filter(|number| *number >= *next)?;
        Some(())
    };
    text.split_inclusive(|byte| *byte == b'\n').filter(|line| follows(line).is_some()).count()
}

/// Gives each side's lines a second, and the table of them.
fn compare(effort: Effort, cluster: &Cluster, job: &str, sides: &[Side]) -> (Vec<f64>, Table) {
    if !cluster.root().join("lines").exists() {
        fs::write(cluster.root().join("lines.c"), include_str!("lines.c")).unwrap();
        cluster.command("cc").args(["-O2", "-w", "-o", "lines", "lines.c"]).succeeds();
    }
    let runs = effort.interleave(sides, |side| side.run(cluster));
    let rate = |(side, runs): (&Side, &Vec<(Duration, f64)>)| {
        (WRITERS * side.count) as f64 / median(runs.iter().map(|run| run.0).collect()).as_secs_f64()
    };
    let rates: Vec<_> = sides.iter().zip(&runs).map(rate).collect();
    let rows = sides.iter().zip(&runs).zip(&rates).map(|((side, runs), rate)| {
        let lost = match 100.0 * runs.iter().map(|run| 1.0 - run.1).fold(0.0, f64::max) {
            0.0 => "none".into(),
            percent => format!("**{percent:.1}%**"),
        };
        let (lines, ratio) = (WRITERS * side.count, rates[0] / rate);
        format!("{} | {lines} | {rate:.0} | {ratio:.2}x | {lost}", side.name)
    });
    let columns =
        ["Side", "Lines", "Lines/s until synced", "First row / this", "Lost or torn, at worst"];
    let table = Table::rows(job, &columns, rows);
    (rates, table)
}

pub fn stdio(effort: Effort) -> Table {
    let cluster = ranks(WRITERS).start();
    let by = |calls, words: &str, lines: usize| {
        let side =
            |name, way, lines| Side { name, way, calls, count: effort.size(lines / WRITERS) };
        let sides = [
            side("plaitfs, `plait exec`", Way::Bypass, lines),
            side("plaitfs, plain mount", Way::Mount, lines / 10),
            side("local file (one node only)", Way::Direct, lines),
        ];
        let job = format!("{WRITERS} processes append lines of {LINE} B to one file with {words}.");
        let (rates, table) = compare(effort, &cluster, &job, &sides);
        let name = format!("{words}: bypass / local file, rate");
        (table, (name, rates[0] / rates[2], "x", Target::AtLeast(1.0)))
    };
    let (c, c_ratio) = by("stdio", "`fprintf` and `fflush`", 400_000);
    let (bash, bash_ratio) = by("echo", "bash's `echo`", 200_000);
    c.and(bash).and(Table::figures("", &[c_ratio, bash_ratio]))
}

pub fn peers(effort: Effort, backing: &Backing) -> Table {
    let builder = if backing.is_local { ranks(WRITERS) } else { Cluster::of(WRITERS) };
    let cluster = builder.lifetime(HOUR).start();
    assert_eq!(cluster[0].backing == cluster[1].backing, backing.is_local, "the rig is missing");
    let ways = [
        ("plaitfs, `plait exec`", Way::Bypass, "write"),
        ("plaitfs, plain mount", Way::Mount, "write"),
        ("`O_APPEND`", Way::Direct, "write"),
        ("`flock` round each append", Way::Direct, "flock"),
        ("a file for each task, then `sort -m`", Way::SortParts, "write"),
    ];
    let side = |((name, way, calls), lines): (_, usize)| Side {
        name,
        way,
        calls,
        count: effort.size(lines / WRITERS),
    };
    let sides: Vec<_> = ways.into_iter().zip(backing.lines).map(side).collect();
    let job =
        format!("{WRITERS} processes make one log of {LINE} B lines on {}.", backing.description);
    compare(effort, &cluster, &job, &sides).1
}
