//! The scales that metrics are on.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unit {
    /// From 0 to 100.
    Percent,
    /// From -1 to 1.
    Correlation,
    /// From 0 up.
    Loss,
}

impl Unit {
    pub fn range(self) -> [f64; 2] {
        match self {
            Self::Percent => [0.0, 100.0],
            Self::Correlation => [-1.0, 1.0],
            Self::Loss => [0.0, f64::MAX],
        }
    }

    /// As reports show it, and as it is compared with a target.
    pub fn decimals(self) -> usize {
        if self == Self::Percent { 2 } else { 4 }
    }

    pub fn sign(self) -> &'static str {
        if self == Self::Percent { "%" } else { "" }
    }

    /// What a plain share or number is multiplied by.
    pub fn factor(self) -> f64 {
        if self == Self::Percent { 100.0 } else { 1.0 }
    }
}
