//! Choosing an instruction set at run time.

use crate::vector::{self, Kernel, Vector};

/// An instruction set, in ascending order of width.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Isa {
    Portable,
    Neon,
    Avx2,
    Avx512,
}

impl Isa {
    pub const ALL: [Self; 4] = [Self::Portable, Self::Neon, Self::Avx2, Self::Avx512];

    pub const fn name(self) -> &'static str {
        match self {
            Self::Portable => "portable",
            Self::Neon => "neon",
            Self::Avx2 => "avx2",
            Self::Avx512 => "avx512",
        }
    }

    /// The floats in one vector.
    pub const fn lanes(self) -> usize {
        match self {
            Self::Portable | Self::Neon => 4,
            Self::Avx2 => 8,
            Self::Avx512 => 16,
        }
    }

    /// The vectors across one tile of a product.
    pub(crate) const fn tile_vectors(self) -> usize {
        match self {
            Self::Portable | Self::Avx2 => 2,
            Self::Neon | Self::Avx512 => 4,
        }
    }

    fn is_present(self) -> bool {
        match self {
            Self::Portable => true,
            Self::Neon => cfg!(target_arch = "aarch64"),
            #[cfg(target_arch = "x86_64")]
            Self::Avx2 => is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma"),
            #[cfg(target_arch = "x86_64")]
            Self::Avx512 => {
                is_x86_feature_detected!("avx512f")
                    && is_x86_feature_detected!("avx512bw")
                    && is_x86_feature_detected!("avx512dq")
                    && is_x86_feature_detected!("avx512vl")
            }
            #[cfg(not(target_arch = "x86_64"))]
            Self::Avx2 | Self::Avx512 => false,
        }
    }
}

/// The kernels for one instruction set. They run only if this CPU has it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Kernels {
    isa: Isa,
    pub(crate) can_run: bool,
}

impl Kernels {
    /// Every set that this CPU can run, narrowest first.
    pub fn available() -> impl Iterator<Item = Self> {
        let present = Isa::ALL.into_iter().filter(|isa| isa.is_present());
        present.map(|isa| Self { isa, can_run: true })
    }

    /// The widest set that this CPU can run, up to `max`.
    pub fn up_to(max: Isa) -> Self {
        let best = Self::available()
            .filter(|kernels| kernels.isa <= max)
            .last();
        best.expect("the portable kernels run anywhere")
    }

    /// Those of another machine, which tell their sizes and panic if they are run.
    pub fn on_paper(isa: Isa) -> Self {
        let can_run = false;
        Self { isa, can_run }
    }

    pub fn isa(self) -> Isa {
        self.isa
    }

    /// # Safety
    /// As `kernel` requires.
    #[inline]
    pub(crate) unsafe fn run<K: Kernel>(self, kernel: K) -> K::Output {
        assert!(self.can_run);
        // SAFETY: so the instructions are present.
        unsafe {
            match self.isa {
                #[cfg(target_arch = "x86_64")]
                Isa::Avx512 => vector::Avx512::enter(kernel),
                #[cfg(target_arch = "x86_64")]
                Isa::Avx2 => vector::Avx2::enter(kernel),
                #[cfg(target_arch = "aarch64")]
                Isa::Neon => vector::Neon::enter(kernel),
                _ => vector::Portable::enter(kernel),
            }
        }
    }
}
