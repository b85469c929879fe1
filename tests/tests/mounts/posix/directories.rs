//! A working directory or a descriptor stays with its directory, whatever becomes of the name or the number.

use std::fs;

use plaitfs_tests::view::{EVERYTHING, Fault, View};
use plaitfs_tests::{Cluster, Run, as_root, wait_until};
use rustix::fs::{Mode, OFlags};

/// Rank 0 is `a` and rank 1 is `b`. Each of `HOLDS` takes a directory on rank 0, and gives the arguments that reach it.
const PRELUDE: &str = "import os, shutil
a, b = os.path.abspath('mount0'), os.path.abspath('mount1')
def cwd(path): os.chdir(path)
def opened(path): return os.open(path, os.O_RDONLY)
def located(path): return os.open(path, os.O_PATH)
HOLDS = cwd, opened, located
def create(name, held): os.close(os.open(name, os.O_WRONLY | os.O_CREAT, dir_fd=held))
def listing(held):
    again = os.open('.', os.O_RDONLY, dir_fd=held)
    try: return os.listdir(again)
    finally: os.close(again)
def fails(call):
    try: call()
    except OSError as error: return error.strerror in ('No such file or directory', 'Stale file handle')
def use_others():
    for number in range(130):
        while not os.access(f'{a}/other{number}', os.X_OK): os.mkdir(f'{a}/other{number}')
";

fn run(cluster: &Cluster, script: &str) {
    cluster.command("python3").args(["-c", &format!("{PRELUDE}{script}")]).succeeds();
}

#[test]
fn a_removed_directory_never_becomes_a_later_one() {
    let script = "for remover in a, b:
  for hold in HOLDS:
    for crowded in False, True:
      for successor in 'scratch', 'results':
        os.mkdir(f'{b}/scratch')
        held = hold(f'{a}/scratch')
        if crowded: use_others()
        os.rmdir(f'{remover}/scratch')
        os.mkdir(f'{b}/{successor}')
        create(f'{b}/{successor}/data', None)
        at = remover, hold, crowded, successor
        assert os.stat(f'{a}/{successor}').st_ino == os.stat(f'{b}/{successor}').st_ino, at
        assert fails(lambda: os.unlink('data', dir_fd=held)), at
        assert fails(lambda: create('new', held)), at
        assert fails(lambda: listing(held)) or listing(held) == [], at
        assert os.listdir(f'{a}/{successor}') == ['data'], at
        shutil.rmtree(f'{b}/{successor}')";
    run(&Cluster::of(2).start(), script);
}

#[test]
fn a_renamed_directory_is_followed_and_not_its_name() {
    let script = "os.makedirs(f'{b}/done/today')
for renamer in a, b:
  for hold in HOLDS:
    for crowded in False, True:
      for moved, to, found in ('job/work', 'job/kept', 'job/kept'), ('job', 'done/today/1', 'done/today/1/work'):
        os.makedirs(f'{b}/job/work')
        held = hold(f'{a}/job/work')
        if crowded: use_others()
        os.rename(f'{renamer}/{moved}', f'{renamer}/{to}')
        os.makedirs(f'{b}/job/work')
        at = renamer, hold, crowded, moved
        assert os.listdir(f'{a}/job/work') == [], at
        create('result', held)
        assert listing(held) == os.listdir(f'{b}/{found}') == ['result'], at
        assert os.stat('.', dir_fd=held).st_ino == os.stat(f'{b}/{found}').st_ino, at
        shutil.rmtree(f'{b}/{to}')
        shutil.rmtree(f'{b}/job')";
    run(&Cluster::of(2).start(), script);
}

#[test]
fn a_directory_that_moves_beyond_any_search_is_kept_if_entered_and_else_fails_loudly() {
    let mut cluster = Cluster::of(2).local_backing().prepare();
    cluster.ranks[0].prefix = vec!["prlimit".into(), "--nofile=512:512".into()];
    cluster.start_all();
    for number in 0..4200 {
        fs::create_dir_all(cluster.main_file(format!("wide/{number}"))).unwrap();
    }
    let script = "os.makedirs(f'{b}/wide/0/far')
for name in 'entered', 'located': os.mkdir(f'{a}/{name}')
os.chdir(f'{a}/entered')
held = located(f'{a}/located')
for number in range(1000): os.stat(f'{a}/wide/{number}')
for name in 'entered', 'located': os.rename(f'{b}/{name}', f'{b}/wide/0/far/{name}')
create('result', None)
assert os.listdir(f'{b}/wide/0/far/entered') == ['result']
assert fails(lambda: create('result', held))
os.stat(f'{a}/wide/0/far/located')
create('result', held)
assert os.listdir(f'{b}/wide/0/far/located') == ['result']";
    run(&cluster, script);
    let log = fs::read_to_string(&cluster[0].log).unwrap();
    assert!(log.contains("\"located\" is in use, but was removed or moved far away"), "{log}");
}

#[test]
fn an_error_of_the_backing_does_not_cost_a_process_its_directory() {
    as_root(|| {
        let mut cluster = Cluster::of(1).local_backing().prepare();
        let view = View::of(&mut cluster, 0);
        cluster.start_all();
        for errno in ["ENOENT", "ESTALE"] {
            let (before, after) = (format!("{errno}.before"), format!("{errno}.after"));
            fs::create_dir(cluster[0].path(&before)).unwrap();
            let how = OFlags::PATH | OFlags::CLOEXEC;
            let held = rustix::fs::open(cluster[0].path(&before), how, Mode::empty()).unwrap();
            for number in 0..140 {
                fs::create_dir_all(cluster[0].path(format!("others/{number}"))).unwrap();
            }
            let make = |name| rustix::fs::mkdirat(&held, name, Mode::RWXU);
            let failing = view.inject(EVERYTHING, Fault::Errno(errno));
            assert!(make("refused").is_err(), "{errno}");
            drop(failing);
            fs::rename(view.backing.join(before), view.backing.join(&after)).unwrap();
            wait_until("the directory is found", || make("made").is_ok());
            assert!(view.backing.join(after).join("made").is_dir(), "{errno}");
        }
    });
}

#[test]
fn a_command_does_not_take_a_renamed_working_directory_for_the_one_that_has_its_name() {
    let cluster = Cluster::of(2).start();
    let script = r#"mkdir run; cd run; echo mine >> a.log
        (cd "$OTHER"; mv run old; mkdir run; echo other >> run/a.log)
        "$PLAIT" log --raw a.log || echo refused"#;
    let mut command = cluster[0].bash(script);
    command.env("OTHER", &cluster[1].mountpoint).env("PLAIT", plaitfs_tests::programs::plait());
    assert!(["mine\n", "refused\n"].contains(&&*command.succeeds()));
}
