//! Servers.

use crate::scripts::PHP_WORK;
use crate::servers::{PhpFpm, Postgres, Redis};
use crate::support::{at_rest, conda};
use crate::{Program, Row, heap, ledger_of, version_in};
use std::path::PathBuf;
use std::process::Command;

pub const PROGRAMS: &[Program] = &[
    ("redis", redis),
    ("postgres", postgres),
    ("php-fpm", php_fpm),
];

fn redis() -> Vec<Row> {
    let row = |program: PathBuf| {
        let version = version_in(Command::new(&program).arg("--version"));
        let redis = Redis::start(&program);
        let ledger = ledger_of(&redis.server.pid());
        let (our, own) = (heap(&ledger, "jemalloc").live, redis.figure("used_memory"));
        Row::new(format!("Redis {version}"), &ledger).against("`used_memory`", our, own)
    };
    let programs = [
        "redis-server".into(),
        conda("allocators/redis/bin/redis-server"),
    ];
    programs.map(row).into()
}

fn postgres() -> Vec<Row> {
    let version = version_in(Command::new(Postgres::program("postgres")).arg("--version"));
    let mut postgres = Postgres::start();
    // Each prepared statement stays in the backend's own memory.
    let own = postgres.number(
        "do $$ begin for n in 1..2000 loop execute format('prepare p%s as select * from pg_proc', n); \
         end loop; end $$; select sum(total_bytes) from pg_backend_memory_contexts",
    );
    let pid = postgres.backend.pid();
    let ledger = at_rest(&pid, || ledger_of(&pid));
    let row = Row::new(format!("PostgreSQL {version}, a backend"), &ledger);
    vec![row.against(
        "`pg_backend_memory_contexts`",
        heap(&ledger, "glibc").live,
        own,
    )]
}

fn php_fpm() -> Vec<Row> {
    let version = version_in(Command::new(PhpFpm::program()).arg("--version"));
    let fpm = PhpFpm::start("");
    let (own, _connection) = fpm.hold(PHP_WORK);
    let pid = fpm.worker();
    let ledger = at_rest(&pid, || ledger_of(&pid));
    let row = Row::new(format!("php-fpm {version}, a worker with opcache"), &ledger);
    vec![row.against("`memory_get_usage()`", heap(&ledger, "Zend").live, own)]
}
