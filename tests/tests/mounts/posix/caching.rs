//! What the kernel may keep for a moment never hides another rank's change.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use plaitfs_tests::{Cluster, Run, wait_until};

#[test]
fn a_busy_directory_loses_its_name_at_once_when_another_rank_takes_that() {
    let script = "import fcntl, os, time
board = open(os.environ['BOARD'], 'r+')
def flagged(inode):
    try: fcntl.lockf(board, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, 2 ** 62 + inode)
    except OSError: return True
    fcntl.lockf(board, fcntl.LOCK_UN, 1, 2 ** 62 + inode)
def make_busy(path):
    while not flagged(os.stat(path).st_ino): pass
    for _ in range(8): inode = os.stat(path).st_ino
    return inode
for number in range(3):
    here, there = (f'mount{rank}/{number}' for rank in (0, 1))
    os.makedirs(f'{there}/inner')
    make_busy(f'{here}/inner')
    os.rename(there, f'{there}.old')
    assert not os.path.exists(f'{here}/inner')
    os.mkdir(there)
    make_busy(here)
    os.rename(f'{there}.old', there)
    assert os.listdir(here) == ['inner']
    inode = make_busy(f'{here}/inner')
    os.rmdir(f'{there}/inner')
    open(f'{here}/inner', 'w').close()
while flagged(inode): time.sleep(0.05)";
    let cluster = Cluster::of(2).local_backing().start();
    let mut python = cluster.command("python3");
    python.env("BOARD", cluster.main_file(".plait/backing.json")).args(["-c", script]).succeeds();
}

#[test]
fn a_file_that_was_long_quiet_shows_a_change_at_once_by_name_and_by_descriptor() {
    let cluster = Cluster::of(2).start();
    let names: Vec<_> = (0..40).map(|number| format!("{number}.bin")).collect();
    names.iter().for_each(|name| fs::write(cluster[1].path(name), "old").unwrap());
    let changed = fs::metadata(cluster[1].path("39.bin")).unwrap().ctime() as u64;
    let quiet = UNIX_EPOCH + Duration::from_millis(changed * 1000 + 3100);
    wait_until("the files are quiet", || SystemTime::now() > quiet);
    for (number, name) in names.iter().enumerate() {
        let (here, there) = (cluster[0].path(name), cluster[1].path(name));
        let writer = File::options().write(true).open(there).unwrap();
        let reader = (number % 2 == 0).then(|| File::open(&here).unwrap());
        assert_eq!(fs::metadata(&here).unwrap().len(), 3);
        let reader = reader.or_else(|| (number % 4 == 1).then(|| File::open(&here).unwrap()));
        writer.write_all_at(b"new", 3).unwrap();
        reader.inspect(|reader| assert_eq!(reader.metadata().unwrap().len(), 6, "{name}"));
        // This stops at the size that the kernel has.
        let (source, copy) = (File::open(&here).unwrap(), tempfile::tempfile().unwrap());
        assert_eq!(rustix::fs::sendfile(&copy, &source, None, 100), Ok(6), "{name}");
        assert_eq!(fs::metadata(&here).unwrap().len(), 6, "{name}");
    }
}
