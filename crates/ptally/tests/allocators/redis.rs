//! redis from outside and under load, against its own `INFO memory`.

use crate::servers::Redis;
use crate::support::{Running, assert_near};
use crate::{Allocator, assert_explained, explain};
use std::path::Path;

fn check(program: &Path) {
    let redis = Redis::start(program);
    // The load rewrites a fixed set of keys, so the heap's size stays put while its blocks change.
    let load = [
        "-t",
        "set",
        "-r",
        "5000",
        "-d",
        "400",
        "-c",
        "4",
        "-P",
        "16",
        "-n",
        "2000000000",
        "--csv",
    ];
    let _load = Running::start(redis.client("redis-benchmark").args(load));
    while redis.figure("total_commands_processed") < 50_000 {}
    for _ in 0..3 {
        let ledger = explain(&[&redis.server.pid()]);
        assert_explained("redis", &ledger, 1);
        assert_near(
            "live bytes",
            Allocator::jemalloc().heap_in(&ledger).live,
            redis.figure("used_memory"),
            2.0,
        );
    }
}

#[test]
fn redis_on_the_systems_jemalloc() {
    check(Path::new("redis-server"));
}

#[cfg(target_arch = "x86_64")]
#[test]
#[ignore = "scripts/test-conda runs it"]
fn redis_with_its_own_jemalloc_built_in() {
    check(&crate::installed("redis/bin/redis-server"));
}
