//! Compiles the libtorch glue against the libtorch that `torch-sys` found.

use std::env;
use std::path::PathBuf;

fn main() {
    let sources = ["call", "globals", "storage"].map(|name| format!("src/torch/glue/{name}.cpp"));
    println!("cargo::rerun-if-changed=src/torch/glue");
    println!("cargo::rustc-check-cfg=cfg(libtorch_cuda)");
    if env::var_os("DOCS_RS").is_some() {
        return;
    }
    let Some(lib) = env::var_os("DEP_TCH_LIBTORCH_LIB").map(PathBuf::from) else {
        println!("cargo::error=torch-sys found no libtorch: set LIBTORCH to one, or build under scripts/with-torch");
        return;
    };
    // For users' build scripts, as DEP_FLEXTENSOR_RPATH. The old tag wins over another libtorch in LD_LIBRARY_PATH.
    println!("cargo::metadata=rpath=-Wl,--disable-new-dtags,-rpath,{}", lib.display());
    println!("cargo::rerun-if-env-changed=LIBTORCH_INCLUDE");
    let root = env::var_os("LIBTORCH_INCLUDE").map_or_else(|| lib.join(".."), PathBuf::from);
    cc::Build::new()
        .cpp(true)
        .std("c++20")
        // The hook runs for every operator, so it is optimised in debug builds too.
        .opt_level(3)
        .debug(false)
        // As in libtorch itself, whose headers otherwise check every reference count.
        .define("NDEBUG", None)
        .flag("-fvisibility=hidden")
        .flag("-isystem")
        .flag(root.join("include"))
        .files(sources)
        .compile("flextensor_glue");
    if lib.join("libtorch_cuda.so").exists() {
        println!("cargo::rustc-cfg=libtorch_cuda");
    }
}
