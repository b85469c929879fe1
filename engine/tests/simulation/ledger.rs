//! What users were told, and what a mount would have shown after each change to the backing. The
//! promises are checked against these as the run goes; a broken one panics.

use std::collections::BTreeMap;

use plaitfs_engine::format::layout::LOST;
use plaitfs_engine::protocol::Status;

use crate::server::{Handle, Server, TOP};
use crate::sharing::{Part, Taken};
use crate::world::{MILLI, Time};

pub struct Record {
    pub file: usize,
    pub node: usize,
    /// When its writer opened the file, and when it appended.
    pub opened: Time,
    pub at: Time,
    /// Starts with the record's number.
    pub bytes: Vec<u8>,
    /// When it appeared in the main file.
    pub shown: Option<Time>,
    pub wiped: bool,
    /// Its epoch was decided, and then dropped by a truncation before it could be seen.
    pub overtaken: bool,
    /// When its rank was killed, and when that node next started.
    pub dead: Option<(Time, Time)>,
    pub part: Option<Part>,
}

impl Record {
    pub fn new(file: usize, node: usize, (opened, at): (Time, Time), bytes: Vec<u8>) -> Self {
        Self {
            file,
            node,
            opened,
            at,
            bytes,
            shown: None,
            wiped: false,
            overtaken: false,
            dead: None,
            part: None,
        }
    }

    /// No journal owes it to the file, and it has no time until it lands.
    pub fn part(file: usize, node: usize, part: Part, bytes: Vec<u8>) -> Self {
        Self {
            wiped: true,
            part: Some(part),
            ..Self::new(file, node, (part.began, Time::MAX / 2), bytes)
        }
    }

    fn is_line_of(&self, bytes: &[u8]) -> bool {
        bytes.split_inclusive(|byte| *byte == b'\n').any(|line| line == self.bytes)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Change {
    Truncate(usize),
    Overwrite(usize, u8),
    Unlink,
}

#[derive(Debug)]
pub struct Edit {
    pub change: Change,
    pub began: Time,
    /// An edit that failed, or whose rank was killed, never returns.
    pub ended: Time,
    daemon: usize,
    /// For one that has not returned: when its rank last decided a truncation of the file.
    decided: Option<Time>,
}

impl Edit {
    /// The time from which on it can drop no record. None if it has dropped none.
    pub fn reach(&self) -> Option<Time> {
        if self.ended < Time::MAX { Some(self.ended) } else { self.decided }
    }
}

#[derive(Default)]
pub struct File {
    pub path: String,
    pub shown: Vec<u8>,
    /// The offset and number of each record in `shown`.
    pub records: Vec<(usize, usize)>,
    pub edits: Vec<Edit>,
    /// It was changed from outside while active, as by a direct edit that raced with its first append.
    pub tampered: bool,
    shrinkings: usize,
    /// Within a round, the task whose part must come next.
    next_task: Option<usize>,
    /// The last record of each node that has appeared.
    latest: BTreeMap<usize, usize>,
}

impl File {
    pub fn is_removed(&self) -> bool {
        self.edits.iter().any(|edit| edit.change == Change::Unlink)
    }

    /// Whether the ledger knows what a mount shows of it.
    pub fn is_followed(&self) -> bool {
        !self.is_removed() && !self.tampered
    }

    /// The edits that drop records.
    pub fn cuts(&self) -> impl Iterator<Item = &Edit> {
        self.edits.iter().filter(|edit| !matches!(edit.change, Change::Overwrite(..)))
    }

    fn is_doing(&self, change: Change) -> bool {
        self.edits.iter().any(|edit| edit.ended == Time::MAX && edit.change == change)
    }
}

#[derive(Default)]
pub struct Ledger {
    pub records: Vec<Record>,
    pub files: Vec<File>,
    pub taken: Taken,
    /// The one node that was struck, if only one may be.
    pub victim: Option<usize>,
    /// The name under which users look for each of their files.
    pub names: BTreeMap<usize, String>,
    /// Since when there has been no fault.
    pub healed_at: Option<Time>,
    /// Since when every rank has been running, and within reach.
    pub recovered_at: Option<Time>,
    /// The worst that a rank has shown when it decided an epoch.
    pub clock_error: Time,
    /// Until when each inode had a link in `tmp`.
    strays: BTreeMap<Handle, Time>,
}

impl Ledger {
    pub fn created(&mut self, path: &str) -> usize {
        self.files.push(File { path: path.to_owned(), ..File::default() });
        self.files.len() - 1
    }

    pub fn note_clocks(&mut self, status: &Status) {
        let errors = status.peers.iter().filter_map(|peer| peer.clock_error);
        self.clock_error = errors.fold(self.clock_error, |most, e| most.max(e.as_nanos() as Time));
    }

    /// How far apart two ranks' calls must be for their order to be certain.
    pub fn slack(&self) -> Time {
        MILLI / 2 + 2 * self.clock_error
    }

    fn of_node(&mut self, node: usize) -> impl Iterator<Item = &mut Record> {
        self.records.iter_mut().filter(move |record| record.node == node)
    }

    pub fn killed(&mut self, node: usize, now: Time) {
        self.of_node(node).for_each(|record| _ = record.dead.get_or_insert((now, Time::MAX)));
    }

    pub fn restarted(&mut self, node: usize, now: Time) {
        let deaths = self.of_node(node).filter_map(|record| record.dead.as_mut());
        deaths.for_each(|(_, until)| *until = now.min(*until));
    }

    pub fn wiped(&mut self, node: usize) {
        self.of_node(node).for_each(|record| record.wiped = true);
    }

    pub fn begin(&mut self, file: usize, daemon: usize, change: Change, now: Time) -> usize {
        let edit = Edit { change, began: now, ended: Time::MAX, daemon, decided: None };
        self.files[file].edits.push(edit);
        self.files[file].edits.len() - 1
    }

    pub fn truncation_decided(&mut self, file: usize, daemon: usize, now: Time) {
        let edits = self.files[file].edits.iter_mut().filter(|edit| edit.daemon == daemon);
        edits.for_each(|edit| edit.decided = Some(now));
    }

    /// Nothing watches a removed file, so this is the only sign that these bytes were merged.
    pub fn cut_from_removed(&mut self, file: usize, bytes: &[u8]) {
        if self.files[file].is_removed() {
            for record in self.records.iter_mut().filter(|record| record.file == file) {
                record.overtaken |= record.is_line_of(bytes);
            }
        }
    }

    /// Chooses an edit that leaves whole records. Only truncations to nothing may overlap.
    pub fn begin_edit(
        &mut self,
        (file, daemon): (usize, usize),
        rng: &mut fastrand::Rng,
        now: Time,
    ) -> Option<(usize, Change)> {
        let File { edits, records, tampered: false, .. } = &self.files[file] else { return None };
        let running: Vec<_> = edits.iter().filter(|edit| edit.ended == Time::MAX).collect();
        let change = match (rng.u8(0..4), rng.choice(records).filter(|_| running.is_empty())) {
            _ if running.iter().any(|edit| edit.change != Change::Truncate(0)) => return None,
            (0, Some((offset, _))) => Change::Truncate(*offset),
            (1, Some((offset, _))) => Change::Overwrite(*offset, b'A' + edits.len() as u8 % 26),
            _ => Change::Truncate(0),
        };
        Some((self.begin(file, daemon, change, now), change))
    }

    pub fn end_edit(&mut self, file: usize, number: usize, now: Time) {
        let (slack, file) = (self.slack(), &mut self.files[file]);
        file.edits[number].ended = now;
        let Edit { change, began, .. } = file.edits[number];
        match change {
            _ if !file.is_followed() => {}
            Change::Overwrite(offset, byte) => {
                assert_eq!(file.shown[offset], byte, "an overwrite returned, and did nothing");
            }
            Change::Truncate(len) => {
                for (_, record) in file.records.iter().filter(|(offset, _)| *offset >= len) {
                    let older = self.records[*record].at + slack < began;
                    assert!(!older, "record {record} outlived a truncation");
                }
            }
            Change::Unlink => {}
        }
    }

    /// Compares what a mount would show now with what it showed before. Where the server `may_crash`,
    /// an unfinished epoch may be undone or become unfinished again, so only finished ones count.
    pub fn watch(&mut self, server: &Server, now: Time, may_crash: bool) {
        self.strays.values_mut().for_each(|until| *until = now.min(*until));
        self.strays.extend(server.strays().map(|inode| (inode, Time::MAX)));
        for number in 0..self.files.len() {
            let file = &mut self.files[number];
            if !file.is_followed() {
                continue;
            }
            let inode = server.lookup((TOP, &file.path)).expect("a main file has vanished");
            if may_crash && server.look(inode).head().is_some_and(|head| !head.is_finished()) {
                continue;
            }
            let visible = server.visible(inode);
            if visible == file.shown {
                continue;
            }
            let (path, len) = (&file.path, visible.len());
            if len < file.shown.len() {
                file.shrinkings += 1;
                let asked =
                    file.is_doing(Change::Truncate(len)) && file.shrinkings <= file.cuts().count();
                assert!(asked, "bytes moved: {path} shrank from {} to {len}", file.shown.len());
                file.records.retain(|(offset, _)| *offset < len);
            }
            let suspect = if visible.starts_with(&file.shown) { &[] } else { &file.shown[..] };
            for (offset, (old, new)) in suspect.iter().zip(visible).enumerate() {
                let kept = old == new || file.is_doing(Change::Overwrite(offset, *new));
                assert!(kept, "bytes moved: byte {offset} of {path} changed from {old} to {new}");
            }
            let mut offset = std::mem::replace(&mut file.shown, visible.to_vec()).len();
            while offset < len {
                offset += self.show(number, offset, &visible[offset..], now);
            }
            assert_eq!(self.files[number].next_task, None, "only some of a round has landed");
        }
    }

    /// Takes in the record that has appeared at the start of `bytes`, and gives its length.
    fn show(&mut self, file: usize, offset: usize, bytes: &[u8], now: Time) -> usize {
        let digits = bytes.iter().take_while(|byte| byte.is_ascii_digit()).count();
        let number = str::from_utf8(&bytes[..digits]).unwrap().parse::<usize>().ok();
        let whole = |record: &Record| record.file == file && bytes.starts_with(&record.bytes);
        let Some(number) = number.filter(|number| self.records.get(*number).is_some_and(whole))
        else {
            let path = &self.files[file].path;
            panic!(
                "no whole record at {offset} of {path}: {:.80}",
                bytes.escape_ascii().to_string()
            );
        };
        let record = &self.records[number];
        assert!(record.shown.is_none(), "record {number} was merged twice");
        let due = self.files[file].next_task.take();
        if let Some(Part { last, follows, refused, .. }) = record.part {
            let in_turn = !follows || self.records[number - 1].shown.is_some();
            assert!(in_turn, "part {number} has overtaken its task's last");
            assert!(!refused, "part {number} of a failed round has landed");
            assert_eq!(due.unwrap_or(0), record.node, "part {number} is out of task order");
            self.files[file].next_task = (!last).then_some(record.node + 1);
        } else {
            assert_eq!(due, None, "record {number} is inside a round");
            let before = self.files[file].latest.insert(record.node, number);
            assert!(before < Some(number), "record {number} lost its rank's order");
        }
        let outlived = |cut: &Edit| record.at + self.slack() < cut.began && cut.ended < now;
        assert!(!self.files[file].cuts().any(outlived), "record {number} outlived a truncation");
        self.files[file].records.push((offset, number));
        self.records[number].shown = Some(now);
        self.records[number].bytes.len()
    }

    /// Whether a truncation or an unlink may have dropped the record, as it may one that was merged.
    fn was_dropped(&self, record: &Record) -> bool {
        self.files[record.file].cuts().any(|cut| self.may_drop(cut, record))
    }

    pub fn may_drop(&self, cut: &Edit, record: &Record) -> bool {
        cut.change == Change::Unlink
            || cut.reach().is_some_and(|reach| record.at - self.slack() < reach)
    }

    pub fn is_in_lost_and_found(&self, record: &Record, server: &Server) -> bool {
        self.is_in_lost(record, server, |_| true)
    }

    /// A link that a dead or suspended rank has in `tmp` passes for a name. So a record that is recovered
    /// while that link stands may be merged into a removed file.
    pub fn went_by_a_stray_link(&self, record: &Record, server: &Server) -> bool {
        let stood = |until: Time| record.dead.is_some_and(|(_, restarted)| restarted < until);
        let mut inodes = self.strays.iter().filter(|(_, until)| stood(**until));
        self.files[record.file].is_removed()
            && inodes.any(|(inode, _)| record.is_line_of(&server.inodes[*inode].bytes))
    }

    fn is_in_lost(&self, record: &Record, server: &Server, chosen: impl Fn(&str) -> bool) -> bool {
        // What an undone epoch had written excuses nothing: its journals still owe those records.
        let entries = server.inodes[server.top(LOST)].entries.iter();
        let mut files = entries.filter(|(name, _)| chosen(name) && !name.contains(".undone."));
        files.any(|(_, file)| record.is_line_of(&server.inodes[*file].bytes))
    }

    /// Checks that a record no longer depends on its journal.
    pub fn check_safe(&self, number: usize, server: &Server) {
        let record = &self.records[number];
        if record.shown.is_some() || self.was_dropped(record) {
            return;
        }
        let file = &self.files[record.file];
        if file.tampered {
            let inode = server.lookup((TOP, &file.path)).expect("a main file has vanished");
            let lines =
                server.inodes[inode].bytes.split_inclusive(|byte| matches!(byte, b'\n' | b'#' | 0));
            let count = lines.filter(|line| *line == record.bytes).count();
            assert!(count < 2, "record {number} was merged twice");
            if count == 1 {
                return;
            }
        }
        // A rank that missed a truncation may be unable to tell which side of it a record is on.
        let unsure = file.cuts().any(|cut| cut.reach().is_some() && record.opened < cut.ended);
        let saved = self.is_in_lost_and_found(record, server);
        // If a crash reopens an epoch whose bytes were since cut off from outside, the state is given up.
        let lost = &server.inodes[server.top(LOST)].entries;
        let given_up = file.tampered && lost.keys().any(|name| name.starts_with("index."));
        assert!(
            (unsure || given_up) && saved,
            "record {number} is not in its file (in lost+found: {saved})"
        );
    }

    /// Checks a record that an `fsync` has merged. The call succeeds if the file is `whole`.
    pub fn check_synced(&self, number: usize, server: &Server, whole: bool) {
        self.check_safe(number, server);
        let record = &self.records[number];
        let set_aside = whole
            && record.shown.is_none()
            && !self.files[record.file].tampered
            // A removed file may go on there as a whole, and then has all of its records.
            && self.is_in_lost(record, server, |name| {
                !(self.files[record.file].is_removed() && name.contains(".moved."))
            });
        assert!(!set_aside, "a sync succeeded for record {number}, which was set aside");
    }

    /// A size counts what was there when it was asked for, and nothing that was not written.
    pub fn check_size(&self, number: usize, size: usize, began: Time, in_reach: bool) {
        let file = &self.files[number];
        let last_cut = file.cuts().map(|cut| cut.ended).max();
        if !file.is_followed() || file.edits.iter().any(|edit| began <= edit.ended) {
            return;
        }
        let is_due = |record: &Record| {
            let follows = last_cut.is_none_or(|ended| ended + self.slack() < record.opened);
            in_reach && record.at < began && !record.wiped && follows
        };
        let unshown = || self.records.iter().filter(|it| it.file == number && it.shown.is_none());
        let due = unshown().filter(|it| is_due(it)).map(|it| it.bytes.len()).sum::<usize>();
        let is_old = |number: usize| self.records[number].shown.is_some_and(|at| at < began);
        let shown = file.records.iter().filter(|(_, it)| is_old(*it) || is_due(&self.records[*it]));
        let least = due + shown.map(|(_, it)| self.records[*it].bytes.len()).sum::<usize>();
        let most = file.shown.len() + unshown().map(|it| it.bytes.len()).sum::<usize>();
        assert!((least..=most).contains(&size), "a size of {size} is not from {least} to {most}");
    }

    pub fn check_read(
        &self,
        number: usize,
        bytes: &[u8],
        began: Time,
        in_reach: impl Fn(&Record) -> bool,
    ) {
        let file = &self.files[number];
        if !file.is_followed() || file.edits.iter().any(|edit| began <= edit.ended) {
            return;
        }
        assert!(file.shown.starts_with(bytes), "a reader of {} saw other bytes", file.path);
        let is_due =
            |record: &Record| record.file == number && record.at < began && in_reach(record);
        for (offset, record) in &file.records {
            let missed = *offset >= bytes.len() && is_due(&self.records[*record]);
            assert!(!missed, "a reader missed record {record}");
        }
        for (index, record) in self.records.iter().enumerate() {
            let excused =
                record.wiped || file.cuts().any(|cut| record.opened < cut.ended + self.slack());
            assert!(
                !is_due(record) || record.shown.is_some() || excused,
                "a reader missed record {index}"
            );
        }
    }
}
