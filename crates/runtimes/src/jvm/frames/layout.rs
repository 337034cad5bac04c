//! Where this JVM keeps what its frames are read from.

use crate::frames::Unreadable;
use crate::jvm::structs::Vm;
use ptally_process::Address;

/// The releases whose encodings and frames, which no table describes, are known.
const RELEASES: [u32; 3] = [17, 21, 25];

pub(super) struct Layout {
    pub cache: CacheLayout,
    pub blob: BlobLayout,
    pub method: MethodLayout,
    /// Whether compressed numbers are written without the byte 0.
    pub excludes_zero: bool,
}

/// The heaps of the code cache, and the blocks in them.
pub(super) struct CacheLayout {
    /// The variables that hold the array of heaps, and where Java code returns to its C++ caller.
    pub heaps: Address,
    pub call_return: Address,
    pub heap_count: u64,
    pub heap_items: u64,
    pub memory: u64,
    pub segment_map: u64,
    pub segment_shift: u64,
    pub low: u64,
    pub high: u64,
    pub block_size: u64,
    pub is_used: u64,
}

/// `CodeBlob` and `nmethod`.
pub(super) struct BlobLayout {
    pub size: u64,
    pub name: u64,
    pub frame_words: u64,
    pub frame_complete: u64,
    pub method: u64,
    pub compile_id: u64,
    pub original_pc: u64,
    pub pcs: u64,
    pub parts: Parts,
}

/// How a compiled method's code and debug information are found.
pub(super) enum Parts {
    /// All lie in its blob.
    Together {
        code_begin: u64,
        code_end: u64,
        deopt_handlers: [u64; 2],
        metadata: u64,
        scopes: u64,
        dependencies: u64,
    },
    /// The debug information lies in two blocks of the C heap.
    Apart {
        code: u64,
        data: u64,
        deopt_handlers: [u64; 2],
        mutable: u64,
        mutable_size: u64,
        relocation_size: u64,
        immutable: u64,
        immutable_size: u64,
        scopes: u64,
    },
}

/// `Method`, and all that leads from it to names and lines.
pub(super) struct MethodLayout {
    pub constant_part: u64,
    pub constant_part_size: u64,
    pub words: u64,
    pub flags: u64,
    pub code_size: u64,
    pub name_index: u64,
    pub pool: u64,
    pub pool_size: u64,
    pub pool_length: u64,
    pub pool_holder: u64,
    pub source_file_index: u64,
    pub class_pool: u64,
    pub class_name: u64,
    pub class_loader_data: u64,
    pub loader: u64,
    pub symbol_length: u64,
    pub symbol_body: u64,
}

impl Layout {
    pub fn read(vm: &Vm) -> Result<Self, Unreadable> {
        let unknown = |why| Unreadable::Unknown(format!("Java frames are not named: {why}"));
        let release = (vm.field(Address::NULL, "Abstract_VM_Version", "_vm_major_version"))
            .and_then(|at| vm.process.u32(at));
        let Some(release) = release.filter(|release| RELEASES.contains(release)) else {
            let name = release.map_or("this release".to_owned(), |it| format!("release {it}"));
            return Err(unknown(format!(
                "ptally reads those of HotSpot 17, 21 and 25, and not of {name}"
            )));
        };
        let read = || {
            Some(Self {
                cache: CacheLayout::read(vm)?,
                blob: BlobLayout::read(vm)?,
                method: MethodLayout::read(vm)?,
                excludes_zero: release >= 21,
            })
        };
        read().ok_or_else(|| unknown(format!("the tables of this HotSpot {release} lack a field")))
    }
}

impl CacheLayout {
    fn read(vm: &Vm) -> Option<Self> {
        let variable = |class, name| vm.field(Address::NULL, class, name);
        Some(Self {
            heaps: variable("CodeCache", "_heaps")?,
            call_return: variable("StubRoutines", "_call_stub_return_address")?,
            heap_count: vm.offset("GrowableArrayBase", "_len")?,
            heap_items: vm.offset("GrowableArray<int>", "_data")?,
            memory: vm.offset("CodeHeap", "_memory")?,
            segment_map: vm.offset("CodeHeap", "_segmap")?,
            segment_shift: vm.offset("CodeHeap", "_log2_segment_size")?,
            low: vm.offset("VirtualSpace", "_low_boundary")?,
            high: vm.offset("VirtualSpace", "_high_boundary")?,
            block_size: vm.size_of("HeapBlock")?,
            is_used: vm.offset("HeapBlock::Header", "_used")?,
        })
    }
}

impl BlobLayout {
    fn read(vm: &Vm) -> Option<Self> {
        let at = |field| vm.offset("nmethod|CompiledMethod|CodeBlob", field);
        let parts = match at("_immutable_data") {
            Some(immutable) => Parts::Apart {
                code: at("_code_offset")?,
                data: at("_data_offset")?,
                deopt_handlers: [
                    at("_deopt_handler_offset")?,
                    at("_deopt_mh_handler_offset")?,
                ],
                mutable: at("_mutable_data")?,
                mutable_size: at("_mutable_data_size")?,
                relocation_size: at("_relocation_size")?,
                immutable,
                immutable_size: at("_immutable_data_size")?,
                scopes: at("_scopes_data_offset")?,
            },
            None => Parts::Together {
                code_begin: at("_code_begin")?,
                code_end: at("_code_end")?,
                deopt_handlers: [at("_deopt_handler_begin")?, at("_deopt_mh_handler_begin")?],
                metadata: at("_metadata_offset")?,
                scopes: at("_scopes_data_begin")?,
                dependencies: at("_dependencies_offset")?,
            },
        };
        Some(Self {
            size: vm.size_of("nmethod")?,
            name: at("_name")?,
            frame_words: at("_frame_size")?,
            frame_complete: at("_frame_complete_offset")?,
            method: at("_method")?,
            compile_id: at("_compile_id")?,
            original_pc: at("_orig_pc_offset")?,
            pcs: at("_scopes_pcs_offset")?,
            parts,
        })
    }
}

impl MethodLayout {
    fn read(vm: &Vm) -> Option<Self> {
        let constant = |field| vm.offset("ConstMethod", field);
        let pool = |field| vm.offset("ConstantPool", field);
        Some(Self {
            constant_part: vm.offset("Method", "_constMethod")?,
            constant_part_size: vm.size_of("ConstMethod")?,
            words: constant("_constMethod_size")?,
            flags: constant("_flags").or(constant("_flags._flags"))?,
            code_size: constant("_code_size")?,
            name_index: constant("_name_index")?,
            pool: constant("_constants")?,
            pool_size: vm.size_of("ConstantPool")?,
            pool_length: pool("_length")?,
            pool_holder: pool("_pool_holder")?,
            source_file_index: pool("_source_file_name_index")?,
            class_pool: vm.offset("InstanceKlass", "_constants")?,
            class_name: vm.offset("Klass", "_name")?,
            class_loader_data: vm.offset("Klass", "_class_loader_data")?,
            loader: vm.offset("ClassLoaderData", "_class_loader")?,
            symbol_length: vm.offset("Symbol", "_length")?,
            symbol_body: vm.offset("Symbol", "_body")?,
        })
    }
}
