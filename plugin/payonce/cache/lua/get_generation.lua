return { dropped, generation }
