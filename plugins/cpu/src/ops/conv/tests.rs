use coreloom_graph::GraphBuilder;
use fastrand::Rng;

use crate::ops::matmul::tests::operand;
use crate::testing::{assert_close, random, run};

/// A convolution, or with `transposed` the one that maps its output's shape back to its input's.
#[derive(Debug)]
struct Case {
    transposed: bool,
    groups: usize,
    /// In a group, on the larger side and on the smaller.
    channels: [usize; 2],
    /// For each axis: the smaller side's size, the kernel, stride, dilation and two pads.
    axes: Vec<[usize; 6]>,
}

impl Case {
    fn random(rng: &mut Rng) -> Self {
        let mut axis = || {
            let [size, kernel, stride, dilation] = [9, 4, 3, 3].map(|end| rng.usize(1..end));
            let reach = (kernel - 1) * dilation;
            [
                size,
                kernel,
                stride,
                dilation,
                rng.usize(..=reach / 2),
                rng.usize(..=reach / 2),
            ]
        };
        let axes = [axis(), axis(), axis()][..rng.usize(1..4)].to_vec();
        let groups = [1, 1, 3, 18][rng.usize(..4)];
        let channels = [(); 2].map(|()| {
            if groups > 3 {
                1
            } else {
                [1, 3, 17][rng.usize(..5 - axes.len()).min(2)]
            }
        });
        Self {
            transposed: rng.usize(..3) == 0,
            groups,
            channels,
            axes,
        }
    }

    fn list(&self, field: usize) -> Vec<usize> {
        self.axes.iter().map(|axis| axis[field]).collect()
    }

    fn larger(&self) -> Vec<usize> {
        let size = |&[n, k, s, d, before, after]: &[usize; 6]| {
            (n - 1) * s + (k - 1) * d + 1 - before - after
        };
        self.axes.iter().map(size).collect()
    }

    /// Each smaller-side position and tap that reach the larger side, and where.
    fn links(&self) -> Vec<(usize, usize, usize)> {
        self.axes.iter().zip(self.larger()).fold(
            vec![(0, 0, 0)],
            |links, (&[n, k, s, d, before, _], size)| {
                let extend = |(small, tap, large): (usize, usize, usize)| {
                    (0..n * k).filter_map(move |i| {
                        let at = (i / k * s + i % k * d)
                            .checked_sub(before)
                            .filter(|&at| at < size)?;
                        Some((small * n + i / k, tap * k + i % k, large * size + at))
                    })
                };
                links.into_iter().flat_map(extend).collect()
            },
        )
    }

    fn check(&self, rng: &mut Rng) {
        let (batch, [wide, narrow]) = (rng.usize(1..3), self.channels);
        let shapes = [(wide, self.larger()), (narrow, self.list(0))]
            .map(|(c, sizes)| [vec![batch, self.groups * c], sizes].concat());
        let (from, to) = (
            &shapes[self.transposed as usize],
            &shapes[!self.transposed as usize],
        );
        let filter_shape = [vec![self.groups * narrow, wide], self.list(1)].concat();
        let tensors =
            [from, &filter_shape, &vec![to[1]], to].map(|shape| random(shape, rng.u64(..)));
        let (mut graph, mut inputs) = (GraphBuilder::new(17), Vec::new());
        let constant = [false, wide >= 32 || rng.usize(..4) > 0, true, false];
        let ids = [0, 1, 2, 3].map(|i| operand(&mut graph, &mut inputs, &tensors[i], constant[i]));
        let ints = |list: Vec<usize>| list.into_iter().map(|n| n as i64).collect::<Vec<_>>();
        let node = graph.node(
            if self.transposed {
                "ConvTranspose"
            } else {
                "Conv"
            },
            &ids[..3],
        );
        let node = node
            .attr("group", self.groups as i64)
            .attr("pads", ints([self.list(4), self.list(5)].concat()));
        let mut y = node
            .attr("strides", ints(self.list(2)))
            .attr("dilations", ints(self.list(3)))
            .output();
        let has_residual = rng.bool();
        if has_residual {
            y = graph.op("Add", &[y, ids[3]]);
        }
        y = graph.node("LeakyRelu", &[y]).attr("alpha", 0.5).output();
        graph.output("y", y);

        let [x, w, bias, residual] = tensors.each_ref().map(|t| t.as_slice::<f32>().unwrap());
        let [large_len, small_len, taps] = [self.larger(), self.list(0), self.list(1)]
            .map(|sizes| sizes.iter().product::<usize>());
        let start = |at: usize| {
            bias[at * batch * to[1] / residual.len() % to[1]]
                + residual[at] * has_residual as u8 as f32
        };
        let (mut sums, links): (Vec<_>, _) =
            ((0..residual.len()).map(start).collect(), self.links());
        for (plane, channel) in
            (0..batch * self.groups * narrow).flat_map(|plane| (0..wide).map(move |c| (plane, c)))
        {
            for &(small, tap, large) in &links {
                let (small, large) = (
                    plane * small_len + small,
                    (plane / narrow * wide + channel) * large_len + large,
                );
                let (source, target) = if self.transposed {
                    (small, large)
                } else {
                    (large, small)
                };
                sums[target] +=
                    x[source] * w[(plane % (self.groups * narrow) * wide + channel) * taps + tap];
            }
        }
        sums.iter_mut().for_each(|sum| *sum = sum.max(*sum / 2.0));
        println!("{self:?}");
        assert_close(&run(&graph, &inputs).unwrap()[0], to, &sums, 3e-4);
    }
}

#[test]
fn convolutions_match_a_plain_loop() {
    for mut rng in (0..150).map(Rng::with_seed) {
        Case::random(&mut rng).check(&mut rng);
    }
}

#[test]
fn every_form_of_winograd_matches_a_plain_loop() {
    for (channels, high, wide, pad) in [
        ([33, 40], 21, 18, 1),
        ([32, 35], 9, 11, 0),
        ([50, 70], 3, 97, 1),
    ] {
        let axes = [high, wide].map(|size| [size, 3, 1, 1, pad, 1]).into();
        Case {
            transposed: false,
            groups: 1,
            channels,
            axes,
        }
        .check(&mut Rng::with_seed(1));
    }
}

#[test]
fn a_long_depthwise_line_is_cut_into_pieces() {
    let case = Case {
        transposed: false,
        groups: 64,
        channels: [1, 1],
        axes: vec![[300, 31, 1, 1, 15, 15]],
    };
    (0..4).for_each(|seed| case.check(&mut Rng::with_seed(seed)));
}
