//! Bounds the work that a device does before it lets others run.

/// The work left in one round, counted in bytes, so that a busy guest cannot put off a pause.
pub(crate) struct Budget(u64);

impl Budget {
    const ROUND: u64 = 2 << 20;
    /// What a request costs, however little it moves.
    const REQUEST: u64 = 4096;

    pub fn new() -> Self {
        Self(Self::ROUND)
    }

    pub fn charge(&mut self, bytes: u64) {
        self.0 = self.0.saturating_sub(bytes.max(Self::REQUEST));
    }

    /// Ends the round, and asks for another.
    pub fn spend_all(&mut self) {
        self.0 = 0;
    }

    pub fn is_spent(&self) -> bool {
        self.0 == 0
    }
}
