//! SQLite keeps every commit that it acknowledges.

use plaitfs_tests::{Cluster, Run};

/// A `Worker` is a process with one connection. Calling it runs a statement, and gives the rows or the error.
const WORKERS: &str = r#"import subprocess, sys
SERVE = '''import sqlite3, sys
db = sqlite3.connect(sys.argv[1], timeout=60, isolation_level=None)
for line in sys.stdin:
    try: print(db.execute(line).fetchall(), flush=True)
    except sqlite3.Error as error: print(error, flush=True)
db.close()'''
class Worker(subprocess.Popen):
    def __init__(self, rank):
        words = [sys.executable, '-c', SERVE, f'mount{rank}/runs.db']
        super().__init__(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    def send(self, statement): print(statement, file=self.stdin, flush=True)
    def answer(self): return self.stdout.readline().strip()
    def __call__(self, statement): return self.send(statement) or self.answer()
INSERT, COUNT = 'insert into runs values (1)', 'select count(*) from runs'
def create(mode):
    with Worker(0) as worker:
        assert worker(f'pragma journal_mode={mode}') == f"[('{mode}',)]"
        assert worker('create table runs(n)') == '[]'
def insert_at_once(ranks):
    workers = [Worker(rank) for rank in ranks]
    for _ in range(20):
        for worker in workers: worker.send(INSERT)
        for worker in workers: assert (answer := worker.answer()) == '[]', answer
    for worker in workers: worker.communicate()
def check(rank):
    with Worker(rank) as worker: print(worker(COUNT), worker('pragma integrity_check'))
"#;

fn run(cluster: &Cluster, script: &str) -> String {
    cluster.command("python3").args(["-c", &format!("{WORKERS}{script}")]).succeeds()
}

#[test]
fn a_second_rank_is_refused_a_database_in_wal_mode_until_the_first_has_closed_it() {
    let cluster = Cluster::of(2).start();
    let script = "create('wal')
first, other, second = Worker(0), Worker(0), Worker(1)
print(first(INSERT), other(INSERT), second(INSERT))
first.communicate()
print(second(COUNT), other(INSERT))
other.communicate()
print(second(INSERT))
second.communicate()
check(0)";
    let expected = "[] [] disk I/O error\ndisk I/O error []\n[]\n[(4,)] [('ok',)]\n";
    assert_eq!(run(&cluster, script), expected);
    let log = std::fs::read_to_string(&cluster[1].log).unwrap();
    assert!(log.contains("runs.db-shm") && log.contains("open in WAL mode"), "{log}");
}

#[test]
fn ranks_take_turns_at_a_database_in_wal_mode_with_several_processes_each() {
    let cluster = Cluster::of(2).start();
    let script = "create('wal')
for rank in 0, 1, 0, 1:
    insert_at_once([rank] * 3)
    with Worker(rank) as killed:
        assert killed(INSERT) == '[]'
        killed.kill()
check(0)";
    assert_eq!(run(&cluster, script), "[(244,)] [('ok',)]\n");
}

#[test]
fn ranks_share_a_database_with_a_rollback_journal() {
    let cluster = Cluster::of(2).start();
    let script = "create('delete')\ninsert_at_once([0, 1])\ncheck(1)";
    assert_eq!(run(&cluster, script), "[(40,)] [('ok',)]\n");
}
