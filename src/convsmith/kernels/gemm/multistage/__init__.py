"""The mma and simt families: one multistage mainloop, in which every thread both loads and multiplies."""
