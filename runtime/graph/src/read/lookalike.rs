//! Names the files that are often taken for ONNX models.

/// How the small text file starts that Git leaves in place of a large one.
pub(super) const LFS_POINTER: &[u8] = b"version https://git-lfs";

/// What these bytes are, if they are plainly something else.
pub(super) fn other_format(bytes: &[u8]) -> Option<&'static str> {
    let at =
        |offset: usize, magic: &[u8]| bytes.get(offset..).is_some_and(|it| it.starts_with(magic));
    Some(match () {
        () if bytes.is_empty() => "the file is empty",
        () if at(0, LFS_POINTER) => {
            "it is a Git LFS pointer; fetch the real file with `git lfs pull`"
        }
        () if at(4, b"\0\0\0\0{") => {
            "it is a safetensors file, which holds weights but no graph; export the model to ONNX"
        }
        () if at(0, b"GGUF") => "it is a GGUF file",
        () if at(0, b"PK\x03\x04") => {
            "it is a zip archive, as PyTorch checkpoints are; unpack it or export the model to ONNX"
        }
        () if at(0, b"\x1f\x8b") => "it is compressed with gzip; unpack it",
        () if at(4, b"TFL3") => "it is a TensorFlow Lite model",
        () if at(4, b"ORTM") => {
            "it is in ONNX Runtime's own format; use the `.onnx` file that it was made from"
        }
        () if at(0, b"<") || at(0, b"\n<!") => {
            "it is a web page or XML; if it was downloaded, fetch the raw file"
        }
        _ => return None,
    })
}
