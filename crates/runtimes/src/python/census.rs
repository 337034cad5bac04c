//! Counts the live blocks of pools by the type of the object in them.

use super::pool_blocks::PoolBlocks;
use super::types::Types;
use ptally_frames::python::PoolHeader;
use ptally_process::{Address, Census, CensusRow, Process, Runs};
use std::collections::BTreeMap;

const NO_OBJECT: &str = "(no object found: dict keys, list items, buffers)";

pub(super) struct TypeCensus<'a> {
    process: &'a Process<'a>,
    types: Types<'a>,
    /// Blocks and bytes: first of those that hold no object, then by type.
    sums: Vec<[u64; 2]>,
    blocks: PoolBlocks,
}

impl<'a> TypeCensus<'a> {
    pub fn new(process: &'a Process<'a>, type_of_types: Address, arenas: Runs) -> Self {
        Self {
            process,
            types: Types::new(process, type_of_types, arenas),
            sums: Vec::new(),
            blocks: PoolBlocks::default(),
        }
    }

    pub fn add(&mut self, start: Address, pool: &PoolHeader) {
        self.blocks
            .each_live(self.process, start, pool, |_, block| {
                let row = self
                    .types
                    .of_block(block)
                    .map_or(0, |index| index as usize + 1);
                if row >= self.sums.len() {
                    self.sums.resize(row + 1, [0; 2]);
                }
                self.sums[row][0] += 1;
                self.sums[row][1] += pool.block_size;
            });
    }

    pub fn finish(self) -> Census {
        // Classes of one name, such as those that a function makes, share a row.
        let mut rows = BTreeMap::<&str, CensusRow>::new();
        let names = self.types.all.iter().map(|own| own.name.as_str());
        for (name, [count, bytes]) in [NO_OBJECT].into_iter().chain(names).zip(self.sums) {
            let row = rows.entry(name).or_default();
            row.count += count;
            row.bytes += bytes;
        }
        let named = |(name, row): (&str, CensusRow)| CensusRow {
            name: name.to_owned(),
            ..row
        };
        Census {
            title: "CPython objects of up to 512 bytes, by type".to_owned(),
            rows: rows
                .into_iter()
                .filter(|(_, row)| row.count > 0)
                .map(named)
                .collect(),
        }
    }
}
