//! The checks that are made once every rank has stopped.

use plaitfs_engine::format::envelope::Enveloped;
use plaitfs_engine::format::frame::Birth;
use plaitfs_engine::format::index::Entry;
use plaitfs_engine::format::layout::{LOST, Name, PEERS, SPILLS, STAGE, TEMP};
use plaitfs_engine::format::listing::{Item, Phase};

use crate::ledger::{Edit, File, Record};
use crate::scenario::{Climate, Rates};
use crate::server::TOP;
use crate::sharing::Numbering;
use crate::world::{Time, World};

/// A record as the index has it.
struct Indexed {
    offset: usize,
    number: usize,
    late: bool,
}

impl World {
    pub fn audit_records(&mut self) {
        let (ledger, server) = (&self.ledger, &self.server);
        for (number, record) in ledger.records.iter().enumerate().filter(|(_, r)| !r.wiped) {
            ledger.check_safe(number, server);
            // A record that no cut could reach, because its rank was dead, must be kept.
            let file = &ledger.files[record.file];
            let mut cuts = file.cuts().filter(|cut| ledger.may_drop(cut, record));
            let missed = |cut: &Edit| {
                let reach = cut.reach().unwrap_or(Time::MAX);
                record.dead.is_some_and(|(from, to)| from < cut.began && reach < to)
            };
            let unseen = record.shown.is_none() && !file.tampered;
            if unseen && !record.overtaken && cuts.all(missed) {
                let merged = ledger.went_by_a_stray_link(record, server);
                let saved = ledger.is_in_lost_and_found(record, server);
                assert!(saved || merged, "record {number} of a dead rank is not in lost+found");
                self.reached.insert("a dead rank's record is set aside");
            }
        }
        let lost = server.names(server.top(LOST));
        let excusable = self.scenario.climate != Climate::Calm
            && ledger.files.iter().any(|file| file.cuts().next().is_some());
        let is_record = |name: &String| !name.starts_with("index.") && !name.contains(".outside.");
        let removed = ledger.files.iter().any(File::is_removed);
        let tampered = ledger.files.iter().any(|file| file.tampered);
        // A crash can bring back the head of a state that was removed, and nothing else of it.
        let revived = |name: &String| self.scenario.rates.crash > 0.0 && name.starts_with("index.");
        // What a `write` had delivered when its daemon died.
        let is_piece = |name: &String| {
            let bytes = &server.inodes[server.lookup((server.top(LOST), name)).unwrap()].bytes;
            ledger.records.iter().any(|record| record.wiped && record.bytes.starts_with(bytes))
        };
        let expected = |name: &String| {
            ((excusable || removed) && is_record(name))
                || (tampered && !name.starts_with("index."))
                || revived(name)
                || (name.contains(".undone.") && self.scenario.climate != Climate::Calm)
                || is_piece(name)
        };
        assert!(lost.iter().all(expected), "lost+found has {lost:?}");
        for file in ledger.files.iter().filter(|file| file.is_followed()) {
            self.audit_order(&self.audit_index(file));
        }
    }

    fn audit_index(&self, file: &File) -> Vec<Indexed> {
        let inode = self.server.lookup((TOP, &file.path)).unwrap();
        assert!(self.server.inodes[inode].bytes == file.shown, "{} has hidden bytes", file.path);
        let listing = self.server.look(inode);
        let index = listing.head().map(|head| Name::item(listing.key, Item::Head(head)));
        let index = index.map(|name| &self.server.inodes[self.server.find(&name).unwrap()].bytes);
        let (mut rest, mut indexed) = (index.map_or(&[][..], |bytes| bytes), Vec::new());
        let (mut birth, mut numbering) = (Birth::Unknown, Numbering::default());
        while !rest.is_empty() {
            match Entry::decode(rest).expect("the index is damaged") {
                Entry::Batch(batch) => {
                    for entry in batch.records().map(Result::unwrap) {
                        let author = batch.authors[entry.author as usize];
                        let number = numbering.next(&self.ledger, author.writer);
                        let record = &self.ledger.records[number];
                        assert_eq!(
                            (entry.len, entry.crc, &batch.origins[author.origin as usize].host),
                            (
                                record.bytes.len() as u64,
                                crc32fast::hash(&record.bytes),
                                &format!("node{}", record.node)
                            ),
                            "the index misdescribes record {number}"
                        );
                        indexed.push(Indexed {
                            offset: entry.offset as usize,
                            number,
                            late: author.late,
                        });
                    }
                }
                Entry::Truncate { len } => indexed.retain(|entry| entry.offset < len as usize),
                Entry::Snapshot(state) => birth = state.birth,
                Entry::Overwrite { .. } => {}
            }
            rest = &rest[Entry::encoded_len(rest).unwrap()..];
        }
        // A rank that dies as it removes a file leaves its state, which readers tell from a later file's.
        if birth.contradicts(self.server.stat(inode).birth) {
            indexed.clear();
        }
        let places: Vec<_> = indexed.iter().map(|entry| (entry.offset, entry.number)).collect();
        assert_eq!(places, file.records, "the index does not match {}", file.path);
        indexed
    }

    fn audit_order(&self, indexed: &[Indexed]) {
        let (mut newest, slack) = (Time::MIN, self.ledger.slack());
        for Indexed { number, late, .. } in indexed {
            let Record { at, node, part, .. } = self.ledger.records[*number];
            if let Some(part) = part {
                // A round lands after all that reachable ranks took before any of its parts.
                newest = if self.scenario.climate == Climate::Calm {
                    newest.max(part.began)
                } else {
                    newest
                };
                continue;
            }
            assert!(
                *late || newest <= at + slack,
                "record {number} is out of time order, and not late"
            );
            let excused =
                self.scenario.climate == Climate::Stormy || self.ledger.victim == Some(node);
            assert!(!late || excused, "record {number} is late");
            newest = if *late { newest } else { newest.max(at) };
        }
    }

    /// A clean shutdown leaves nothing of the rank's, unless the backing failed it.
    pub fn audit_leavings(&self) {
        assert_eq!(self.server.names(self.server.top(PEERS)), [""; 0], "cards are left");
        let Rates { fail_op, sicken, crash, .. } = self.scenario.rates;
        let dirs = match (crash > 0.0, fail_op + sicken > 0.0) {
            (true, _) => &[][..],
            (false, true) => &[STAGE],
            (false, false) => &[SPILLS, STAGE, TEMP],
        };
        for name in dirs.iter().flat_map(|dir| self.server.names(self.server.top(dir))) {
            let mut stopped = self.daemons.iter().filter(|daemon| daemon.stopped_cleanly);
            assert!(
                !stopped.any(|daemon| name.starts_with(&daemon.id.to_string())),
                "{name} is left"
            );
        }
    }

    pub fn audit_rest(&self) {
        for listing in self.server.keys().into_iter().map(|key| self.server.listing(key)) {
            let active = |item: &Item| match item {
                Item::Head(head) => head.phase != Phase::Resting,
                Item::Pin(_) | Item::Swap(_) => true,
                Item::Old { .. } | Item::Alias { .. } => false,
            };
            assert!(!listing.items.iter().any(active), "a file is not at rest: {listing:?}");
        }
    }
}
