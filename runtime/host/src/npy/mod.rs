//! NumPy's `.npy` and `.npz` files, in any byte order and memory order, compressed or not.

mod header;

use std::fs::File;
use std::io::{BufReader, BufWriter, Read, Write};
use std::path::Path;

use coreloom_abi::{Error, Result, Tensor, byte_len};
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipArchive, ZipWriter};

use header::Header;

/// Tensors with their names, in the order of their file.
pub type Arrays = Vec<(String, Tensor<'static>)>;

/// Reads what `numpy.save` wrote.
pub fn read_npy(path: impl AsRef<Path>) -> Result<Tensor<'static>> {
    let read = || read_array(File::open(&path).map_err(Error::invalid_input)?);
    read().map_err(|error| error.context(format!("cannot read {}", path.as_ref().display())))
}

/// Reads what `numpy.savez` or `numpy.savez_compressed` wrote.
pub fn read_npz(path: impl AsRef<Path>) -> Result<Arrays> {
    let read = || read_archive(File::open(&path).map_err(Error::invalid_input)?);
    read().map_err(|error| error.context(format!("cannot read {}", path.as_ref().display())))
}

/// Writes a file for `numpy.load`.
pub fn write_npz<'t, 'e: 't>(
    path: impl AsRef<Path>,
    arrays: impl IntoIterator<Item = (&'t str, &'t Tensor<'e>)>,
) -> Result<()> {
    let write = || -> Result<(), Box<dyn std::error::Error>> {
        // Headers come first, so that a type that NumPy lacks leaves an existing file as it is.
        let entry = |(name, tensor)| Ok((name, header::encode(tensor)?, tensor));
        let entries = arrays.into_iter().map(entry).collect::<Result<Vec<_>>>()?;
        let mut archive = ZipWriter::new(BufWriter::new(File::create(&path)?));
        let options = SimpleFileOptions::default()
            .compression_method(CompressionMethod::Stored)
            .large_file(true);
        for (name, header, tensor) in entries {
            archive.start_file(format!("{name}.npy"), options)?;
            archive.write_all(&header)?;
            archive.write_all(tensor.as_bytes())?;
        }
        Ok(archive.finish()?.flush()?)
    };
    write()
        .map_err(|error| Error::new(format!("cannot write {}: {error}", path.as_ref().display())))
}

fn read_archive(file: File) -> Result<Arrays> {
    let mut archive = ZipArchive::new(BufReader::new(file)).map_err(|error| {
        Error::invalid_input(format!(
            "it is no .npz file, as numpy.savez writes ({error})"
        ))
    })?;
    let indices = 0..archive.len();
    let read = |index| {
        let entry = archive.by_index(index).map_err(Error::invalid_input)?;
        let name = entry.name().map_err(Error::invalid_input)?;
        let name = name.strip_suffix(".npy").unwrap_or(&name).to_owned();
        let tensor = read_array(entry).map_err(|error| error.context(format!("{name:?}")))?;
        Ok((name, tensor))
    };
    indices.map(read).collect()
}

fn read_array(mut source: impl Read) -> Result<Tensor<'static>> {
    let header = Header::read(&mut source)?;
    let expected = byte_len(header.dtype, &header.shape)?;
    // The buffer grows with what is there, not with what the header claims. Asking for one byte
    // more reaches the end, where an archive checks its checksum.
    let mut bytes = Vec::new();
    let read = source.take(expected as u64 + 1).read_to_end(&mut bytes);
    read.map_err(Error::invalid_input)?;
    if bytes.len() != expected {
        let fault = if bytes.len() < expected {
            "is truncated"
        } else {
            "has more data"
        };
        return Err(Error::invalid_input(format!(
            "it {fault}: {} of shape {:?} takes {expected} bytes",
            header.dtype, header.shape
        )));
    }
    let size = header.dtype.size();
    if header.is_swapped {
        bytes.chunks_exact_mut(size).for_each(<[u8]>::reverse);
    }
    if header.is_column_major {
        bytes = to_row_major(&bytes, &header.shape, size);
    }
    Tensor::from_bytes(header.dtype, header.shape, &bytes)
}

fn to_row_major(columns: &[u8], shape: &[usize], size: usize) -> Vec<u8> {
    let mut rows = vec![0; columns.len()];
    for (mut from, element) in columns.chunks_exact(size).enumerate() {
        let mut to = 0;
        for &dim in shape {
            to = to * dim + from % dim;
            from /= dim;
        }
        rows[to * size..][..size].copy_from_slice(element);
    }
    rows
}

#[cfg(test)]
mod tests {
    use coreloom_abi::DType;

    use super::*;

    fn npy(header: &str, data: &[u8]) -> Vec<u8> {
        let length = (header.len() as u16).to_le_bytes();
        [b"\x93NUMPY\x01\x00", &length[..], header.as_bytes(), data].concat()
    }

    #[test]
    fn every_type_and_odd_shape_comes_back_as_it_was_written() {
        let mut arrays = Arrays::new();
        for &dtype in DType::ALL.iter().filter(|&&dtype| dtype != DType::BF16) {
            for shape in [&[][..], &[3], &[2, 0], &[1, 2, 3]] {
                let bytes: Vec<_> = (0..).take(byte_len(dtype, shape).unwrap()).collect();
                let tensor = Tensor::from_bytes(dtype, shape, &bytes).unwrap();
                arrays.push((format!("/é/{tensor:?}"), tensor));
            }
        }
        let file = tempfile::NamedTempFile::new().unwrap();
        write_npz(&file, arrays.iter().map(|(name, tensor)| (&**name, tensor))).unwrap();
        assert_eq!(read_npz(&file).unwrap(), arrays);
    }

    #[test]
    fn big_endian_fortran_order_gives_the_plain_array() {
        let header = "{'descr': '>i2', 'fortran_order': True, 'shape': (2, 3, 2), }";
        let stored = [0, 6, 2, 8, 4, 10, 1, 7, 3, 9, 5, 11].map(i16::to_be_bytes);
        let tensor = read_array(&npy(header, stored.as_flattened())[..]).unwrap();
        assert_eq!(
            tensor,
            Tensor::new([2, 3, 2], (0..12i16).collect()).unwrap()
        );
    }

    #[test]
    fn a_file_from_python_2_is_read() {
        let header = "{'descr': '|u1', 'fortran_order': False, 'shape': (1L, 2L), }";
        let tensor = read_array(&npy(header, &[7, 8])[..]).unwrap();
        assert_eq!(tensor, Tensor::new([1, 2], vec![7u8, 8]).unwrap());
    }

    #[test]
    fn bad_files_are_named_for_what_they_are() {
        let file = |descr: &str, shape: &str| {
            let header = format!("{{'descr': {descr}, 'fortran_order': False, 'shape': {shape}}}");
            npy(&header, &[0; 8])
        };
        for (bytes, expected) in [
            (b"1,2,3\n4,5,6\n".to_vec(), "no .npy file"),
            (b"PK\x03\x04\0\0\0\0".to_vec(), "is an .npz"),
            (file("'<f4'", "(3,)"), "truncated"),
            (file("'<f4'", "(1,)"), "more data"),
            (file("'<f4'", "(1000000000000,)"), "truncated"),
            (file("'<f4'", "(4294967296, 4294967296)"), "too large"),
            (file("'<f4'", "(-2,)"), "header"),
            (file("'|O'", "(1,)"), "numpy.savez"),
            (file("'<U2'", "(1,)"), "astype"),
            (file("[('a', '<f4')]", "(2,)"), "astype"),
        ] {
            let error = read_array(&bytes[..]).unwrap_err();
            assert!(error.message.contains(expected), "{error}");
        }
    }
}
