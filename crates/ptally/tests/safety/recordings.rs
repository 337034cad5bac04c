//! Recordings whose bytes, rows or schema someone has changed.

#[path = "../support/repack.rs"]
mod repack;

use crate::support::{Scratch, assert_ends_cleanly, stdout_of};
use crate::{READERS, RECORDING, edit, with_recording};
use ptally_fuzz::Random;
use rusqlite::Connection;
use rusqlite::types::Value;
use std::fs;

fn texts(db: &Connection, sql: &str) -> Vec<String> {
    let mut statement = db.prepare(sql).unwrap();
    let rows = statement.query_map([], |row| row.get(0)).unwrap();
    rows.map(Result::unwrap).collect()
}

/// Replaces a few of the numbers, texts and lists in `json`.
pub fn garble_json(json: &mut serde_json::Value, random: &mut Random) {
    use serde_json::Value::{Array, Number, Object, String};
    match json {
        Object(fields) => fields
            .values_mut()
            .for_each(|field| garble_json(field, random)),
        Array(items) if random.one_in(20) => items.truncate(random.index(items.len())),
        Array(items) if items.len() > 8 && random.one_in(2) => {}
        Array(items) => items.iter_mut().for_each(|item| garble_json(item, random)),
        Number(number) if random.one_in(30) => {
            let is_small = number.as_u64().is_none_or(|number| number < 1 << 16);
            *number = (random.edge() >> if is_small { 32 } else { random.below(2) }).into();
        }
        String(text) if random.one_in(60) => *text = random.odd_text(),
        _ => {}
    }
}

fn change_a_column(db: &Connection, random: &mut Random) {
    let tables = texts(db, "SELECT name FROM sqlite_schema WHERE type = 'table'");
    let table = random.pick(&tables);
    let columns = texts(
        db,
        &format!("SELECT name FROM pragma_table_info('{table}')"),
    );
    let column = random.pick(&columns);
    let kind = texts(db, &format!("SELECT typeof(max({column})) FROM {table}"));
    let value = match (random.below(12), kind[0].as_str()) {
        (0, _) => Value::Null,
        (1, _) => Value::Real(*random.pick(&[f64::INFINITY, -1e300, 0.5])),
        (2, _) => Value::Blob(vec![0xff]),
        (3, _) | (_, "text") => Value::Text(random.odd_text()),
        (4..7, _) => Value::Integer(random.below(30) as i64),
        _ => Value::Integer(random.edge() as i64),
    };
    let (key, stride) = (&columns[0], 1 + random.below(4).pow(2));
    let rows = format!(
        "unicode(substr({key}, -1)) % {stride} = {}",
        random.below(stride)
    );
    match random.below(8) {
        0 => db.execute(&format!("DELETE FROM {table} WHERE {rows}"), []),
        _ => db.execute(
            &format!("UPDATE OR IGNORE {table} SET {column} = ? WHERE {rows}"),
            [value],
        ),
    }
    // A key takes only integers.
    .unwrap_or_default();
}

fn change_the_ledgers(db: &Connection, random: &mut Random) {
    for detail in texts(db, "SELECT detail FROM ledger") {
        let mut json = serde_json::from_str(&detail).unwrap();
        garble_json(&mut json, random);
        let update = "UPDATE ledger SET detail = ? WHERE detail = ?";
        db.execute(update, [json.to_string(), detail]).unwrap();
    }
}

#[test]
fn fuzz_recordings() {
    fuzz(with_recording);
}

#[test]
fn fuzz_packed_recordings() {
    fuzz(|| {
        let scratch = with_recording();
        repack::repack(&scratch.path("whole.ptally"), &scratch.path(RECORDING));
        scratch
    });
}

fn fuzz(with_recording: fn() -> Scratch) {
    ptally_fuzz::run(40, |random| {
        let scratch = with_recording();
        match random.below(8) {
            0 => {
                let mut bytes = fs::read(scratch.path(RECORDING)).unwrap();
                // The schema comes first, and damage there would only ever be refused outright.
                bytes[16 << 10..]
                    .chunks_mut(16 << 10)
                    .for_each(|part| random.damage(part));
                fs::write(scratch.path(RECORDING), bytes).unwrap();
            }
            1 | 2 => change_the_ledgers(&edit(&scratch), random),
            _ => (0..=random.below(3)).for_each(|_| change_a_column(&edit(&scratch), random)),
        }
        for _ in 0..4 {
            assert_ends_cleanly(&mut scratch.capped_ptally(random.pick::<&str>(&READERS)));
        }
    });
}

const ENDLESS: &str =
    "WITH RECURSIVE n (i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) SELECT max(i) FROM n";

fn changed(sql: &str) -> Scratch {
    let scratch = with_recording();
    edit(&scratch).execute_batch(sql).unwrap();
    scratch
}

#[test]
fn the_files_own_views_and_triggers_never_run() {
    let scratch = changed(&format!(
        "DROP VIEW stack_profile_frame; CREATE VIEW stack_profile_frame AS {ENDLESS};
         DROP VIEW heap_by_function; CREATE VIEW heap_by_function AS {ENDLESS};
         CREATE TRIGGER trap AFTER INSERT ON frame BEGIN {ENDLESS}; END"
    ));
    for reader in READERS {
        stdout_of(&mut scratch.capped_ptally(reader));
    }
    let mut writer = ptally_store::Writer::reopen(&scratch.path(RECORDING)).unwrap();
    let recording = ptally_store::Recording::open(&scratch.path("whole.ptally")).unwrap();
    let frames = recording.stack_table().unwrap().frames;
    writer
        .write(&ptally_store::Batch {
            frames,
            ..Default::default()
        })
        .unwrap();
}

#[test]
fn code_in_place_of_a_table_and_endless_stacks_are_refused() {
    for (sql, complaint) in [
        (&*format!("DROP TABLE note; CREATE VIEW note (ts, upid, text) AS SELECT ({ENDLESS}), 1, ''"), "damaged"),
        ("ALTER TABLE note ADD COLUMN more AS (zeroblob(1e9))", "holds code"),
        ("DROP TABLE note; CREATE VIRTUAL TABLE note USING fts4 (ts, upid, text)", "holds code"),
        ("UPDATE stack_profile_callsite SET parent_id = id", "does not fit"),
        (
            "WITH RECURSIVE n (i) AS (SELECT max(id) + 1 FROM stack_profile_callsite UNION ALL SELECT i + 1 FROM n WHERE i < 9000)
             INSERT INTO stack_profile_callsite SELECT i, 0, i - 1, 0 FROM n; UPDATE site SET callsite_id = 9000",
            "more than 8192 frames",
        ),
    ] {
        let scratch = changed(sql);
        for reader in ["report a.ptally", "report a.ptally --html -"] {
            let said = assert_ends_cleanly(&mut scratch.capped_ptally(reader));
            assert!(said.as_ref().is_some_and(|said| said.contains(complaint)), "{sql}: {said:?}");
        }
    }
    let cyclic = changed("UPDATE stack_profile_callsite SET parent_id = id");
    assert_ends_cleanly(&mut cyclic.capped_ptally("sql a.ptally select*from\tstack"));
}
