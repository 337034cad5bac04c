//! A map that lacks sizes or rows never passes for a whole one.

use crate::{explain, fixture, notes_say, text};
use ptally_formats::saved;
use ptally_ledger::Incomplete;

fn smaps() -> String {
    let row = |start: u64, name: &str| {
        let end = start + 0x10_0000;
        format!(
            "{start:x}-{end:x} rw-p 00000000 00:00 0 {name}\nSize: 1024 kB\nRss: 100 kB\n\
             Private_Dirty: 100 kB\nAnonymous: 100 kB\nVmFlags: rd wr\n"
        )
    };
    let rows = [(1, "[heap]"), (2, ""), (3, "[anon:cache]"), (4, "[stack]")];
    rows.map(|(place, name)| row(place << 32, name)).concat()
}

const PMAP: &str = "9:   app
Address           Kbytes     RSS   Dirty Mode  Mapping
0000550000000000      40      12       0 r-x-- app
0000550000100000    8192    6000    6000 rw---   [ anon ]
00007ffe00000000     132       8       8 rw---   [ stack ]
---------------- ------- ------- -------
total kB            8364    6020    6008
";

#[test]
fn wherever_a_map_is_cut_it_keeps_its_size_or_is_marked() {
    let others = [
        "meminfo.txt",
        "showmap.txt",
        "showmap-a.txt",
        "vmmap-summary.txt",
    ];
    for map in others
        .map(fixture)
        .into_iter()
        .chain([smaps(), PMAP.into()])
    {
        let whole = saved::read(map.as_bytes()).unwrap();
        assert_eq!(whole.incomplete, None, "{map}");
        for at in 0..map.len() {
            if let Ok(part) = saved::read(&map.as_bytes()[..at]) {
                assert!(
                    part.rss == whole.rss || part.incomplete.is_some(),
                    "{}",
                    &map[..at]
                );
            }
        }
    }
}

#[test]
fn a_lost_start_or_middle_is_marked() {
    let smaps = smaps();
    let second = "200000000-200100000 rw-p 00000000 00:00 0 \n";
    let (_, after_second) = smaps.split_at(smaps.find("300000000-").unwrap());
    for (part, kib) in [
        (smaps[smaps.find("Rss").unwrap()..].to_owned(), 300),
        (smaps.replace(second, ""), 300),
        (smaps.replacen("Rss: 100", "Rss: 1,000", 1), 300),
        (format!("[...]\n{after_second}"), 200),
        (
            PMAP.replace("0000550000000000      40      12       0 r-x-- app\n", ""),
            6008,
        ),
    ] {
        let ledger = saved::read(part.as_bytes()).unwrap();
        assert_eq!(ledger.incomplete, Some(Incomplete::MissingRows), "{part}");
        assert_eq!(ledger.rss, kib * 1024, "{part}");
    }
}

#[test]
fn a_wrapped_name_or_a_rollup_after_the_map_leaves_it_whole() {
    let rollup = "100000000-400100000 ---p 00000000 00:00 0 [rollup]\nRss: 400 kB\n";
    for form in [smaps().replace(" [", "\n["), smaps() + rollup] {
        assert_eq!(explain(form), explain(smaps()));
    }
}

#[test]
fn another_tools_output_in_the_file_is_not_called_damaged() {
    let smaps = smaps();
    let headers = smaps.lines().filter(|line| line.contains(" rw-p "));
    let maps: String = headers.map(|line| line.to_owned() + "\n").collect();
    assert_eq!(explain(maps.clone() + &smaps), explain(&smaps));
    for both in [maps.clone() + PMAP, PMAP.to_owned() + &maps] {
        let ledger = explain(both);
        assert_eq!(ledger["rss"], 6020 * 1024);
        assert!(ledger["incomplete"].is_null() && notes_say(&ledger, "also has maps output"));
    }
}

#[test]
fn the_views_show_unknown_sizes_and_lower_bounds_as_such() {
    let smaps = smaps();
    let headers = smaps.lines().filter(|line| line.contains(" rw-p "));
    let maps = headers.collect::<Vec<_>>().join("\n");
    let ledger = text("explain", &maps);
    assert!(
        ledger.starts_with("RSS is unknown") && ledger.contains("unknown  RSS"),
        "{ledger}"
    );
    assert!(
        !ledger.contains("0 B") && ledger.contains("1.0 MiB"),
        "{ledger}"
    );
    assert!(text("map", &maps).contains("4.0 MiB          ?"));

    let half = &smaps[..smaps.find("300000000-").unwrap()];
    assert!(text("explain", half).contains("200.0 KiB 100.0%  or more RSS"));
    assert!(text("map", half).contains("total, at least"));
    assert!(notes_say(&explain(half), "no [stack]"));
}
