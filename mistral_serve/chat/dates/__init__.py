"""Dates and times that a model copies as they are printed, put into the form that a schema asks for.

Whatever it is told, a model that has been copying may go on with "16/02/2027". A grammar that wants a year there makes
1602-02-20 of it. So at a schema's `places` for dates the grammar takes the printed `forms` too, and the `reader`
converts them as the reply passes.
"""
