//! Prints the frames that a profile would show: `symbolize FILE < HEX-ADDRESSES`.

use ptally_binary::Module;
use std::{env, error::Error, fs::File, io, path::PathBuf};

fn main() -> Result<(), Box<dyn Error>> {
    let path = PathBuf::from(env::args_os().nth(1).ok_or("name a file")?);
    let module = Module::open(File::open(&path)?, &path)?;
    for line in io::stdin().lines() {
        let address = u64::from_str_radix(line?.trim_start_matches("0x"), 16)?;
        println!("{address:#x} {:?}", module.symbolize(address));
    }
    Ok(())
}
