//! Each part over a temporary backing and a running protocol, with no kernel mount.

use std::ffi::OsStr;

use plaitfs_config::Config;
use plaitfs_engine::journal::{Geometry, HeapStorage};
use plaitfs_engine::protocol::Command;
use rustix::fs::{AtFlags, Mode, OFlags, RenameFlags};

use super::*;

const ROOT: u64 = 1;
const ME: &Caller = &Caller { request: 1, thread: 0, uid: 0, gid: 0 };

/// Runs a test, which also gets a way to read a main file behind the rank's back.
fn with_rank(test: impl FnOnce(&Fs, &dyn Fn(&str) -> String) + Send + 'static) {
    let (dir, me, mut config) = (tempfile::tempdir().unwrap(), RankId(1), Config::default());
    config.merge.interval = std::time::Duration::from_secs(3600);
    let backing = Arc::new(Backing::create(dir.path()).unwrap());
    let (size, opener) = (Geometry::for_size(0), (me, Default::default(), Default::default()));
    let journal = Arc::new(Journal::open(Box::new(HeapStorage), size, vec![], opener).unwrap().0);
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    tokio::task::LocalSet::new().block_on(&runtime, async {
        let engine = Engine::start(me, &config, &journal, &backing, None);
        engine.command(Command::Start { dead: Vec::new() }).await.unwrap();
        let info = MountInfo::default();
        let fs = Fs::new(me, backing, journal, engine, &config, info, false).unwrap();
        let stored = move |name: &str| std::fs::read_to_string(dir.path().join(name)).unwrap();
        tokio::task::spawn_blocking(move || test(&fs, &stored)).await.unwrap();
    });
}

/// Gives the node and the handle.
fn open(fs: &Fs, name: &str, flags: OFlags) -> (u64, u64) {
    let (attr, opened) = fs.files.create(ME, ROOT, OsStr::new(name), Mode::RWXU, flags).unwrap();
    (attr.id, opened.handle)
}

fn piece(handle: u64, process: u64, text: &str) -> Piece<&[u8]> {
    let (bytes, flags) = (text.as_bytes(), OFlags::APPEND);
    Piece { handle, process, offset: 0, bytes, flags, mapped: false, drop_privileges: false }
}

/// A file with one record, which is still in the journal.
fn appended(fs: &Fs, name: &str, text: &str) -> (u64, u64) {
    let (id, handle) = open(fs, name, OFlags::RDWR | OFlags::APPEND);
    fs.try_write(ME, &piece(handle, 1, text)).unwrap().unwrap();
    (id, handle)
}

#[test]
fn names_hide_the_state_and_follow_an_active_file() {
    with_rank(|fs @ Fs { names, .. }, _| {
        let (id, _) = appended(fs, "a", "x");
        names.rename(ME, (ROOT, "a".into()), (ROOT, "b".into()), RenameFlags::empty()).unwrap();
        let listed = names.readdir(ROOT, names.opendir(ME, ROOT).unwrap(), 0, 4096).unwrap();
        let shown: Vec<_> = listed.iter().filter(|it| it.name != "." && it.name != "..").collect();
        assert!(matches!(shown[..], [only] if only.id == id && only.name == "b"));
        let view = names.stat(id).unwrap();
        assert_eq!((view.stat.stx_nlink, view.links()), (2, 1), "the pin is not the user's");
        let removed = names.unlink(ME, ROOT, OsStr::new(".plait"), AtFlags::REMOVEDIR);
        assert_eq!(removed.unwrap_err().errno(), Errno::PERM);
        names.forget(id, 1);
        assert_eq!(names.stat(id).err().unwrap().errno(), Errno::STALE);
    });
}

#[test]
fn appends_hold_a_partial_line_until_its_process_closes() {
    with_rank(|fs, stored| {
        let (_, handle) = appended(fs, "a.log", "one, ");
        fs.try_write(ME, &piece(handle, 2, "two\n")).unwrap().unwrap();
        fs.appends.publish(ME).unwrap();
        assert_eq!(stored("a.log"), "two\n");
        fs.appends.flush(ME, &fs.files.handle(handle).unwrap().appender, 1).unwrap();
        fs.appends.publish(ME).unwrap();
        assert_eq!(stored("a.log"), "two\none, ");
    });
}

#[test]
fn files_order_reads_and_edits_after_unmerged_appends() {
    with_rank(|fs @ Fs { files, .. }, stored| {
        let ((id, handle), mut read) = (appended(fs, "a", "abc"), [0; 3]);
        assert_eq!((files.getattr(ME, id, None).unwrap().stat.stx_size, &*stored("a")), (3, ""));
        assert_eq!((fs.read(ME, handle, 0, &mut read, false), &read), (Ok(3), b"abc"));
        files.write(ME, &piece(handle, 1, "def")).unwrap();
        let overwrite = Piece { offset: 3, flags: OFlags::empty(), ..piece(handle, 1, "D") };
        files.write(ME, &overwrite).unwrap();
        files.write(ME, &piece(handle, 1, "ghi")).unwrap();
        files.setattr(ME, id, &Changes { size: Some(7), ..Changes::default() }).unwrap();
        assert_eq!(stored("a"), "abcDefg");
    });
}

#[test]
fn locks_pass_on_only_once_the_holders_records_are_merged() {
    with_rank(|fs @ Fs { locks, .. }, stored| {
        let lock = |owner| Lock { owner, kind: libc::F_WRLCK, range: None };
        let ((_, first), (_, second)) = (appended(fs, "a", "x"), open(fs, "a", OFlags::WRONLY));
        locks.lock(ME, first, lock(1), false).unwrap();
        assert_eq!(locks.lock(ME, second, lock(2), false).unwrap_err().errno(), Errno::AGAIN);
        fs.waits.interrupt(ME.request);
        assert_eq!(locks.lock(ME, second, lock(2), true).unwrap_err().errno(), Errno::INTR);
        assert_eq!(stored("a"), "");
        fs.release(ME, first);
        assert_eq!((locks.lock(ME, second, lock(2), false), &*stored("a")), (Ok(()), "x"));
    });
}

#[test]
fn sharing_gives_each_line_of_a_queue_to_one_reader() {
    with_rank(|fs, _| {
        appended(fs, "queue", "a\nbb\n");
        let step =
            |dir, name: &str| fs.names.lookup(ME, dir, name.as_ref()).unwrap().mirror.unwrap();
        let mirror = [".plait", "take", "queue"].into_iter().fold(ROOT, step);
        let reader = || fs.sharing.open_queue(ME, mirror, OFlags::RDONLY).unwrap().handle;
        let taken = [reader(), reader(), reader()].map(|it| fs.read(ME, it, 0, &mut [0; 9], false));
        assert_eq!(taken, [Ok(2), Ok(3), Ok(0)]);
    });
}
