//! Carries out the lifecycle's actions for many containers.
