//! Reads that can fail, and never fault.

/// The memory of the process that a runtime runs in.
pub trait Memory {
    /// Fills `into` with the bytes at `address`, if all of them can be read.
    fn read(&self, address: u64, into: &mut [u8]) -> Option<()>;

    /// Comes before a read at an address that nothing alive points to. A reader that remembers
    /// which pages it can read must ask again.
    fn probe(&self, _address: u64) -> Option<()> {
        Some(())
    }

    /// The `N` bytes at `address`.
    #[inline(always)]
    fn array<const N: usize>(&self, address: u64) -> Option<[u8; N]> {
        let mut bytes = [0; N];
        self.read(address, &mut bytes)?;
        Some(bytes)
    }

    /// The byte at `address`.
    #[inline(always)]
    fn u8(&self, address: u64) -> Option<u8> {
        self.array(address).map(u8::from_le_bytes)
    }

    /// The 32 bits at `address`.
    #[inline(always)]
    fn u32(&self, address: u64) -> Option<u32> {
        self.array(address).map(u32::from_le_bytes)
    }

    /// The word at `address`.
    #[inline(always)]
    fn u64(&self, address: u64) -> Option<u64> {
        self.array(address).map(u64::from_le_bytes)
    }

    /// The word that lies `offset` bytes into the structure at `address`.
    #[inline(always)]
    fn field(&self, address: u64, offset: u64) -> Option<u64> {
        self.u64(address.wrapping_add(offset))
    }
}

impl<Read: Fn(u64, &mut [u8]) -> Option<()>> Memory for Read {
    fn read(&self, address: u64, into: &mut [u8]) -> Option<()> {
        self(address, into)
    }
}
