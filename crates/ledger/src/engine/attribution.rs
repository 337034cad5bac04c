//! Gives each region's resident bytes to the claims that won them, and the rest to the region's
//! own name. Working region by region is what makes the leaves sum to the kernel's RSS.

use super::rows::{Bytes, Rows};
use crate::claims::Segment;
use crate::fold::share_of;
use crate::regions::{Context, Fallback};
use crate::{Explanation, MapPart, MapRegion, PageTally, UnexplainedRange, path};
use ptally_process::{Address, AddressRange, How, Process, Region};
use ptally_runtimes::Owner;
use rustc_hash::{FxHashMap, FxHashSet};
use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::ops::Range;

const UNEXPLAINED_RANGES_LISTED: usize = 5;

pub(super) struct Attribution<'a, 'h> {
    process: &'a Process<'a>,
    heap: &'a mut PageTally<'h>,
    rows: Rows,
    /// What each owner won.
    won: FxHashMap<Owner, Bytes>,
    unexplained: Vec<UnexplainedRange>,
}

/// Addresses of one region with one owner; `None` is the region's own.
struct Piece {
    range: Range<Address>,
    owner: Option<Owner>,
    resident: u64,
    swapped: u64,
}

impl<'a, 'h> Attribution<'a, 'h> {
    pub fn new(process: &'a Process<'a>, heap: &'a mut PageTally<'h>) -> Self {
        Self {
            process,
            heap,
            rows: Rows::default(),
            won: FxHashMap::default(),
            unexplained: Vec::new(),
        }
    }

    /// Fills in the map, and returns every row but those that the heap's pages give.
    pub fn attribute(mut self, explanation: &mut Explanation) -> Rows {
        let segments = self.heap.claims().settle();
        let regions = self.process.regions();
        let has_code = regions.iter().filter(|region| region.protection.execute);
        let programs: FxHashSet<&str> = has_code.map(|region| region.name.as_str()).collect();
        for region in regions {
            let is_program = programs.contains(region.name.as_str());
            let context = Context {
                is_program,
                knows_allocator: self.heap.has_allocator(),
            };
            let fallback = crate::regions::fallback(region, context);
            let pieces = self.cut(region, &segments);
            self.count(region, &pieces, &fallback);
            let claims = &*self.heap.claims();
            let is_heap = |piece: &&Piece| {
                piece
                    .owner
                    .is_some_and(|owner| claims.info(owner).heap.is_some())
            };
            let in_heap = pieces
                .iter()
                .filter(is_heap)
                .map(|piece| piece.resident)
                .sum();
            explanation.huge_in_heap += share_of(region.huge, in_heap, region.resident);
            self.share_pss(region, &pieces, &fallback, &mut explanation.pss_by_kind);
            explanation
                .regions
                .push(self.label(region, pieces, &fallback.owner.label));
        }
        self.add_owners_rows();
        self.unexplained
            .sort_unstable_by_key(|range| (Reverse(range.resident), range.start));
        self.unexplained.truncate(UNEXPLAINED_RANGES_LISTED);
        explanation.unexplained_ranges = self.unexplained;
        self.rows
    }

    fn cut(&self, region: &Region, segments: &[Segment]) -> Vec<Piece> {
        let pages = self.process.snapshot().pages.as_ref();
        let mut swap_left = region.swapped;
        let mut pieces = Vec::new();
        let mut push = |range: Range<Address>, owner| {
            if !range.is_empty() {
                let swapped = pages
                    .map_or(0, |p| p.swapped.bytes_in(range.clone()))
                    .min(swap_left);
                swap_left -= swapped;
                let resident = self.process.resident_bytes(range.clone());
                pieces.push(Piece {
                    range,
                    owner,
                    resident,
                    swapped,
                });
            }
        };
        let first = segments.partition_point(|segment| segment.range.end <= region.start);
        let mut at = region.start;
        for segment in segments[first..]
            .iter()
            .take_while(|s| s.range.start < region.end)
        {
            let range = segment.range.start.max(at)..segment.range.end.min(region.end);
            // Without the pages' states, a part of a region cannot be measured.
            if pages.is_some() || range == region.range() {
                push(at..range.start, None);
                at = range.end;
                push(range, Some(segment.owner));
            }
        }
        push(at..region.end, None);
        pieces
    }

    fn count(&mut self, region: &Region, pieces: &[Piece], fallback: &Fallback) {
        let mut left = Bytes {
            resident: region.resident,
            shared: region.shared(),
            swapped: region.swapped,
        };
        for piece in pieces {
            let Some(owner) = piece.owner else {
                if fallback.owner.path == path::UNEXPLAINED {
                    let resident = if pieces.len() == 1 {
                        region.resident
                    } else {
                        piece.resident
                    };
                    let Range { start, end } = piece.range;
                    self.unexplained
                        .extend((resident > 0).then_some(UnexplainedRange {
                            start,
                            end,
                            resident,
                        }));
                }
                continue;
            };
            let won = self.won.entry(owner).or_default();
            let shared = self.process.shared().bytes_in(piece.range.clone());
            left.resident -= piece.resident;
            left.shared -= shared;
            left.swapped -= piece.swapped;
            won.swapped += piece.swapped;
            match self.heap.claims().info(owner).heap {
                Some(heap) => self.heap.own(piece.range.clone(), heap),
                None => {
                    won.resident += piece.resident;
                    won.shared += shared;
                }
            }
        }
        left.shared = left.shared.min(left.resident);
        // What is left is unclaimed, or was charged to the region but not found in its page table.
        if let [
            Piece {
                owner: Some(owner), ..
            },
        ] = pieces
        {
            self.won.entry(*owner).or_default().add(left);
            return;
        }
        let Fallback { owner, dirty } = fallback;
        let Some(dirty) = dirty else {
            return self.rows.add_bytes(&owner.path, left, owner.how);
        };
        // Of a file's pages, the clean ones are the first to be shared.
        let resident = left.resident.saturating_sub(*dirty);
        let clean = Bytes {
            resident,
            shared: left.shared.min(resident),
            swapped: 0,
        };
        left.resident -= clean.resident;
        left.shared -= clean.shared;
        for (part, bytes) in [("clean", clean), ("dirty", left)] {
            let path = format!("{}/{part}", owner.path);
            self.rows.add_bytes(&path, bytes, owner.how);
        }
    }

    /// The kernel gives PSS for whole regions, so a region's owners share it by resident bytes.
    fn share_pss(
        &mut self,
        region: &Region,
        pieces: &[Piece],
        fallback: &Fallback,
        kinds: &mut BTreeMap<String, u64>,
    ) {
        let claims = &*self.heap.claims();
        let mut left = region.proportional;
        for (index, piece) in pieces.iter().enumerate() {
            let share = match index + 1 == pieces.len() {
                true => left,
                false => share_of(region.proportional, piece.resident, region.resident),
            };
            left -= share;
            let (path, how) = match piece.owner.map(|owner| claims.info(owner)) {
                Some(info) => (&info.path, info.how),
                None => (&fallback.owner.path, fallback.owner.how),
            };
            let kind = path
                .split('/')
                .next()
                .filter(|_| how != How::Guessed)
                .unwrap_or(path::UNEXPLAINED);
            if share > 0 {
                let sum = kinds.entry(kind.to_owned()).or_default();
                *sum = sum.saturating_add(share);
            }
        }
    }

    fn label(&mut self, region: &Region, pieces: Vec<Piece>, own_label: &str) -> MapRegion {
        let claims = &*self.heap.claims();
        let page = self.process.page_size();
        let mut parts: Vec<MapPart> = Vec::new();
        for Piece {
            range,
            owner,
            resident,
            swapped,
        } in pieces
        {
            let label = owner.map_or(own_label, |owner| &claims.info(owner).label);
            // The map is of mappings: an owner of less than a page does not split one.
            match parts.last_mut() {
                Some(last) if last.label == label || range.size() < page => {
                    last.end = range.end;
                    last.resident += resident;
                    last.swapped += swapped;
                }
                Some(last) if last.end - last.start < page => {
                    label.clone_into(&mut last.label);
                    last.end = range.end;
                    last.resident += resident;
                    last.swapped += swapped;
                }
                _ => {
                    let Range { start, end } = range;
                    parts.push(MapPart {
                        start,
                        end,
                        label: label.to_owned(),
                        resident,
                        swapped,
                    });
                }
            }
        }
        let found = parts
            .iter()
            .fold((0, 0), |sum, p| (sum.0 + p.resident, sum.1 + p.swapped));
        let mut label = own_label.to_owned();
        if let Some(largest) = parts.iter_mut().max_by_key(|part| part.end - part.start) {
            largest.resident += region.resident - found.0;
            largest.swapped += region.swapped - found.1;
            label.clone_from(&largest.label);
        }
        if parts.len() == 1 {
            parts = Vec::new();
        }
        MapRegion {
            region: Region {
                owner: None,
                tag: None,
                private: None,
                ..region.clone()
            },
            label,
            parts,
        }
    }

    fn add_owners_rows(&mut self) {
        let claims = &*self.heap.claims();
        for carving in &claims.carvings {
            if let Some(won) = self.won.get_mut(&carving.from) {
                let bytes = won.split_off(carving.bytes);
                let how = carving.how.max(claims.info(carving.from).how);
                self.rows.add_bytes(&carving.path, bytes, how);
            }
        }
        for (&owner, &bytes) in &self.won {
            let info = claims.info(owner);
            self.rows.add_bytes(&info.path, bytes, info.how);
        }
    }
}
