//! Compresses the PTX, which the repository holds as text, for the library to embed.

#[cfg(feature = "cuda")]
fn main() -> std::io::Result<()> {
    use std::{env, fs};

    /// The fastest: this runs unoptimised, in every dependent's build.
    const LEVEL: u8 = 1;
    println!("cargo::rerun-if-changed=ptx");
    let (out, mut list) = (env::var("OUT_DIR").expect("cargo sets it"), Vec::new());
    for target in fs::read_dir("ptx")? {
        let target = target?;
        for file in fs::read_dir(target.path())? {
            let (file, target) = (file?, target.file_name());
            let name = format!("{}.{}", target.display(), file.file_name().display());
            let (path, ptx) = (format!("{out}/{name}"), fs::read(file.path())?);
            fs::write(&path, miniz_oxide::deflate::compress_to_vec_zlib(&ptx, LEVEL))?;
            list.push(format!("({name:?}, include_bytes!({path:?})),"));
        }
    }
    list.sort();
    fs::write(format!("{out}/shipped.rs"), format!("&[{}]", list.concat()))
}

#[cfg(not(feature = "cuda"))]
fn main() {}
