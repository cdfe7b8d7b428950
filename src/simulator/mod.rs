//! Runs both halves over modelled lanes on a virtual clock.
