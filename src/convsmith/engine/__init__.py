"""Engines: a model built for given inputs on one device, its memory, its replay, its reports and its file."""
