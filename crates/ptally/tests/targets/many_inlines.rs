//! Much inlined library code, to compare symbolizers on.

use std::collections::{BTreeMap, HashSet};

fn main() {
    let mut counts = BTreeMap::new();
    let words: HashSet<String> = std::env::args().collect();
    for letter in words.iter().flat_map(|word| word.chars()) {
        *counts.entry(letter).or_insert(0) += 1;
    }
    let mut ranked: Vec<(char, u32)> = counts.into_iter().collect();
    ranked.sort_by_key(|&(_, count)| count);
    std::thread::spawn(move || println!("{ranked:?}")).join().unwrap();
}
