"""Turns samples into chunks: it checks them against the schema, lays them out as columns, and cuts the stream."""
