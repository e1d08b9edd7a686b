//! `coreloom run`: NumPy's files in and out, and what it says of bad ones.

use coreloom::Tensor;
use coreloom::npy::{read_npz, write_npz};

use crate::models;
use crate::support::{Folder, assert_mentions, repository};

fn floats(shape: &[usize], values: &[f32]) -> Tensor<'static> {
    Tensor::new(shape, values.to_vec()).unwrap()
}

/// `adder.onnx`, and two files that NumPy wrote. In `unusual.npz`, which is compressed, `a` is 0
/// to 5, big-endian and in Fortran order, and `b` is 0 to 50. `unusual.npy` is that `a`.
fn folder() -> Folder {
    let folder = Folder::new();
    folder.write("adder.onnx", models::adder());
    for name in ["unusual.npy", "unusual.npz"] {
        let file = repository().join("tests/data").join(name);
        std::fs::copy(file, folder.path(name)).unwrap();
    }
    folder
}

#[test]
fn an_archive_as_numpy_wrote_it_gives_the_sum() {
    let folder = folder();
    let args = [
        "run",
        "adder.onnx",
        "--input",
        "unusual.npz",
        "--output",
        "out.npz",
    ];
    let printed = folder.coreloom(&args).text();
    assert_mentions(&printed, &["sum", "[2, 3]", "0.0 11.0 22.0 33.0 44.0 55.0"]);
    let sum = floats(&[2, 3], &[0.0, 11.0, 22.0, 33.0, 44.0, 55.0]);
    let saved = read_npz(folder.path("out.npz")).unwrap();
    assert_eq!(saved, [("sum".to_owned(), sum)]);
}

#[test]
fn files_of_both_kinds_combine_whatever_their_names() {
    let folder = folder();
    let ones = floats(&[2, 3], &[1.0; 6]);
    write_npz(folder.path("seed=1 é.npz"), [("b", &ones)]).unwrap();
    let inputs = ["--input", "a=unusual.npy", "--input", "seed=1 é.npz"];
    let printed = folder.coreloom(&[&["run", "adder.onnx"], &inputs[..]].concat());
    assert_mentions(&printed.text(), &["1.0 2.0 3.0 4.0 5.0 6.0"]);
}

#[test]
fn a_bare_npy_file_is_the_only_input() {
    let folder = folder();
    folder.write("relu.onnx", models::rectifier());
    let printed = folder.coreloom(&["run", "relu.onnx", "--input", "unusual.npy"]);
    assert_mentions(&printed.text(), &["0.0 1.0 2.0 3.0 4.0 5.0"]);
}

#[test]
fn the_chosen_model_runs_on_its_shapes_or_its_sample() {
    let folder = folder();
    let config = r#"Host(models: {
        "shaped": (path: "adder.onnx", shapes: {"a": [7, 3]}),
        "sampled": (path: "adder.onnx", samples: ["unusual.npz"]),
    })"#;
    folder.write("host.ron", config);
    let run = |model| folder.coreloom(&["run", "host.ron", "--model", model]);
    assert_mentions(&run("shaped").text(), &["[7, 3]", "..."]);
    assert_mentions(&run("sampled").text(), &["0.0 11.0 22.0"]);
    assert_mentions(&run("other").failure(), &["other", "sampled", "shaped"]);
    let unchosen = folder.coreloom(&["run", "host.ron"]).failure();
    assert_mentions(&unchosen, &["--model", "sampled", "shaped"]);
}

#[test]
fn bad_inputs_are_named_and_leave_the_output_file_alone() {
    let folder = folder();
    let doubles = Tensor::new([2, 3], vec![0f64; 6]).unwrap();
    write_npz(folder.path("doubles.npz"), [("b", &doubles)]).unwrap();
    write_npz(folder.path("unnamed.npz"), [("arr_0", &doubles)]).unwrap();
    let whole = std::fs::read(folder.path("unusual.npy")).unwrap();
    folder.write("cut.npy", &whole[..whole.len() - 1]);
    folder.write("table.csv", "1,2,3\n");
    let cases: &[(&[&str], &[&str])] = &[
        (&["absent.npz"], &["absent.npz", "No such file"]),
        (&["table.csv"], &["table.csv", "numpy.savez"]),
        (&["a=cut.npy"], &["cut.npy", "truncated"]),
        (&["a=unusual.npz"], &["is an .npz"]),
        (&["unusual.npy"], &["NAME=FILE.npy", "\"a\", \"b\""]),
        (&["a=unusual.npy"], &["no tensor", "\"b\""]),
        (&["unnamed.npz"], &["arr_0"]),
        (&["a=unusual.npy", "doubles.npz"], &["float64", "float32"]),
        (&["a=unusual.npy", "unusual.npz"], &["\"a\"", "twice"]),
    ];
    let kept = folder.write("out.npz", "earlier results");
    for (inputs, expected) in cases {
        let mut args = vec!["run", "adder.onnx", "--output", "out.npz"];
        args.extend(inputs.iter().flat_map(|input| ["--input", input]));
        assert_mentions(&folder.coreloom(&args).failure(), expected);
    }
    assert_eq!(std::fs::read(kept).unwrap(), b"earlier results");
}
