"""Speech units: encoding speech as discrete units, and decoding them in a chosen voice."""
