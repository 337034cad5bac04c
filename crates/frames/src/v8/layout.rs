//! Where each known release of V8 keeps what is read of it.
//!
//! V8's `v8dbg_` symbols describe only some of this, so the rest is by release, and the symbols
//! confirm that a build is the usual one. Offsets count from the start of an object.

use core::ffi::CStr;

/// Every page of the heap starts on such a boundary.
pub const PAGE_ALIGNMENT: u64 = 256 << 10;

/// The symbol by which a module is known to hold V8.
pub const MAJOR_VERSION: &CStr = c"_ZN2v88internal7Version6major_E";
const MINOR_VERSION: &CStr = c"_ZN2v88internal7Version6minor_E";

/// The index of each word in the record that describes a page.
pub struct PageRecord {
    /// The page's size.
    pub size: usize,
    /// The isolate's heap.
    pub heap: usize,
    /// Where its objects start.
    pub area_start: usize,
    /// Where they end.
    pub area_end: usize,
    /// How many bytes they take.
    pub allocated: usize,
    /// Its space.
    pub owner: usize,
    /// Its links to its neighbours in the space, where a freed page still names its old space.
    pub links: Option<u64>,
}

/// Every known form of that record, oldest first.
pub const PAGE_RECORDS: [PageRecord; 3] = [
    // To V8 11, the record starts the page.
    PageRecord {
        size: 0,
        heap: 2,
        area_start: 3,
        area_end: 4,
        allocated: 5,
        owner: 8,
        links: None,
    },
    // V8 12.4 puts the flags and the page's address first.
    PageRecord {
        size: 2,
        heap: 3,
        area_start: 4,
        area_end: 5,
        allocated: 6,
        owner: 9,
        links: Some(33),
    },
    // From V8 13, the page's second word points to the record.
    PageRecord {
        size: 6,
        heap: 8,
        area_start: 9,
        area_end: 7,
        allocated: 3,
        owner: 10,
        links: Some(33),
    },
];

/// The kinds of object that are read.
#[derive(Clone, Copy)]
pub(super) enum Kind {
    Map,
    SharedInfo,
    ScopeInfo,
    Script,
    DebugInfo,
    Bytecode,
    InterpreterData,
    FeedbackVector,
    Code,
    Instructions,
    /// What holds the positions and other tables of code.
    CodeTable,
    /// A plain array of bytes, where that is another kind.
    Bytes,
    DeoptimizationData,
    Literals,
    SharedInfoWrapper,
}

pub(super) const KINDS: usize = Kind::SharedInfoWrapper as usize + 1;
/// The instance type of a kind that a release does not have.
const ABSENT: u16 = u16::MAX;

/// One release of V8.
pub struct Layout {
    version: (u32, u32),
    /// The instance type of each [`Kind`].
    pub(super) types: [u16; KINDS],
    pub(super) page: Page,
    /// A closure's `SharedFunctionInfo`.
    pub(super) closure_shared: u64,
    /// Where a frame keeps its feedback vector, in words below the frame pointer.
    pub(super) feedback_slot: u64,
    pub(super) shared: Shared,
    pub(super) scope: Scope,
    pub(super) bytecode: Bytecode,
    pub(super) code: Code,
    pub(super) deoptimization: Deoptimization,
    pub(super) maglev: Option<Maglev>,
}

pub(super) struct Page {
    pub record: &'static PageRecord,
    /// Whether the page's second word points to the record.
    pub is_record_apart: bool,
    /// The index of the page's own word that has its flags.
    pub flags: usize,
    pub executable: u64,
}

/// `SharedFunctionInfo`: what all closures of one function have in common.
pub(super) struct Shared {
    /// Where a builtin has its number.
    pub builtin: usize,
    pub name_or_scope: usize,
    pub script: usize,
    pub literal_id: usize,
}

pub(super) struct Scope {
    /// Where its 32 bits of flags lie.
    pub flags: usize,
    pub function_type: u32,
    /// Where its position in the source lies, if that is before the fields of varying size.
    pub start: Option<usize>,
}

pub(super) struct Bytecode {
    pub positions: usize,
    pub constants: u64,
    pub header: u64,
    /// For each opcode a digit: the size of its instruction.
    pub sizes: &'static [u8],
    /// For each opcode a digit: how many of its operands a prefix widens.
    pub scalable: &'static [u8],
}

pub(super) struct Code {
    /// The bytes of an `InstructionStream` before its instructions.
    pub stream_header: u64,
    /// Deoptimization data, or for baseline code its bytecode.
    pub data: usize,
    pub positions: usize,
    pub flags: usize,
    pub size: usize,
    /// The kind of baseline code. Maglev's and TurboFan's follow.
    pub baseline: u32,
}

/// Indices in the deoptimization data of optimised code, and the table that leads to its entries.
pub(super) struct Deoptimization {
    pub literals: u64,
    /// The optimised function. Its inlining positions and its first exit follow.
    pub shared: u64,
    pub first_entry: u64,
    /// Where a table of safepoints has its length, which its format follows.
    pub safepoints_length: usize,
}

pub(super) struct Maglev {
    /// For each opcode of a frame translation a digit: how many operands it has.
    pub operands: &'static [u8],
}

static LAYOUTS: [Layout; 3] = [
    // node 20.
    Layout {
        version: (11, 3),
        types: [
            255, 262, 261, 167, 153, 191, 159, 249, 245, 252, 190, ABSENT, 175, 240, ABSENT,
        ],
        page: Page {
            record: &PAGE_RECORDS[0],
            is_record_apart: false,
            flags: 1,
            executable: 1 << 21,
        },
        closure_shared: 24,
        feedback_slot: 5,
        shared: Shared {
            builtin: 8,
            name_or_scope: 16,
            script: 32,
            literal_id: 52,
        },
        scope: Scope {
            flags: 12,
            function_type: 2,
            start: None,
        },
        bytecode: Bytecode {
            positions: 32,
            constants: 16,
            header: 54,
            sizes: b"1111123455621211111244222322211123334224424434433344454533333333333333\
                3333333333222211122245545653455564455333333332222154124143423333111422\
                2222222222222222222242335211112112454412211111111111111111",
            scalable: b"0000012342310100000133111211100002223113313313322233333322222222222222\
                2222222222111100011134434542344232244222222221111022012022212222000311\
                1111111111111111111131224100001001343301100000000000000000",
        },
        code: Code {
            stream_header: 16,
            data: 16,
            positions: 24,
            flags: 48,
            size: 56,
            baseline: 11,
        },
        deoptimization: Deoptimization {
            literals: 2,
            shared: 6,
            first_entry: 11,
            safepoints_length: 0,
        },
        maglev: None,
    },
    // node 22.
    Layout {
        version: (12, 4),
        types: [
            264, 274, 272, 167, 154, 205, 207, 258, 206, 210, 212, 186, 213, 247, ABSENT,
        ],
        page: Page {
            record: &PAGE_RECORDS[1],
            is_record_apart: false,
            flags: 0,
            executable: 1 << 18,
        },
        closure_shared: 32,
        feedback_slot: 6,
        shared: Shared {
            builtin: 8,
            name_or_scope: 16,
            script: 32,
            literal_id: 52,
        },
        scope: Scope {
            flags: 12,
            function_type: 2,
            start: None,
        },
        bytecode: Bytecode {
            positions: 24,
            constants: 40,
            header: 64,
            sizes: b"1111123455621211111244222322211123334242244244344353344454533333333333\
                3333333333333222211122245545653455564455333333333122211541241434233331\
                114222222222222222222222242335211112112454412211111111111111111",
            scalable: b"0000012342310100000133111211100002223131133133133242233333322222222222\
                2222222222222111100011134434542344232244222222222011100220120222122220\
                003111111111111111111111131224100001001343301100000000000000000",
        },
        code: Code {
            stream_header: 32,
            data: 8,
            positions: 16,
            flags: 48,
            size: 52,
            baseline: 10,
        },
        deoptimization: Deoptimization {
            literals: 2,
            shared: 6,
            first_entry: 11,
            safepoints_length: 0,
        },
        maglev: Some(Maglev {
            operands: b"5333213432103311111111111111111101111121",
        }),
    },
    // node 24.
    Layout {
        version: (13, 6),
        types: [
            272, 282, 280, 167, 154, 186, 188, 266, 187, 192, 196, 217, 193, 199, 195,
        ],
        page: Page {
            record: &PAGE_RECORDS[2],
            is_record_apart: true,
            flags: 0,
            executable: 1 << 21,
        },
        closure_shared: 32,
        feedback_slot: 6,
        shared: Shared {
            builtin: 16,
            name_or_scope: 24,
            script: 40,
            literal_id: 60,
        },
        scope: Scope {
            flags: 8,
            function_type: 4,
            start: Some(32),
        },
        bytecode: Bytecode {
            positions: 24,
            constants: 40,
            header: 64,
            sizes: b"1111123455621211111244422223222111233342422444244434435334445453333333\
                3333333333333333322221122224554565345556445533333333312221154124143423\
                33311142222222222422222222222244235211112112454412211111111111111111",
            scalable: b"0000012342310100000133311112111000022231311333133313324223333332222222\
                2222222222222222211110011113443454234423224422222222201110022012022212\
                22200031111111111311111111111133124100001001343301100000000000000000",
        },
        code: Code {
            stream_header: 32,
            data: 8,
            positions: 16,
            flags: 52,
            size: 56,
            baseline: 10,
        },
        deoptimization: Deoptimization {
            literals: 3,
            shared: 7,
            first_entry: 12,
            safepoints_length: 4,
        },
        maglev: Some(Maglev {
            operands: b"643321343331003311101111111111111111101111121",
        }),
    },
];

impl Layout {
    /// The layout of the V8 whose exported numbers `value_of` reads, if it is a known one.
    pub fn find(value_of: impl Fn(&CStr) -> Option<u32>) -> Option<&'static Self> {
        let version = (value_of(MAJOR_VERSION)?, value_of(MINOR_VERSION)?);
        let release = LAYOUTS.iter().find(|known| known.version == version);
        release.filter(|layout| layout.is_borne_out(value_of))
    }

    /// Compressed pointers, a sandbox or a missing part would change one of these.
    fn is_borne_out(&self, value_of: impl Fn(&CStr) -> Option<u32>) -> bool {
        let shared_type = self.types[Kind::SharedInfo as usize];
        let required = [
            (c"v8dbg_TaggedSize", 8),
            (c"v8dbg_CodeKindBaseline", self.code.baseline),
            (
                c"v8dbg_type_SharedFunctionInfo__SHARED_FUNCTION_INFO_TYPE",
                shared_type.into(),
            ),
            (
                c"v8dbg_class_JSFunction__shared__SharedFunctionInfo",
                self.closure_shared as u32,
            ),
            (
                c"v8dbg_class_BytecodeArray__data__uintptr_t",
                self.bytecode.header as u32,
            ),
        ];
        let code_size = value_of(c"v8dbg_class_Code__instruction_size__int");
        (required.iter()).all(|&(name, value)| value_of(name) == Some(value))
            && code_size.is_none_or(|offset| offset as usize == self.code.size)
    }
}
