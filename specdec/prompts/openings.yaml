# How `self` prompts begin; the target writes the rest. Model-written.
# <slot> takes one entry of that word list, and <slot1> keeps its entry throughout an opening. 2..9 is a random number.
openings:
  chat:
    - "What are the main"
    - "What is the difference between"
    - "I have a question about <topic>. Why"
    - "I have been reading about <topic>. How"
    - "I am new to <topic>. What"
    - "Explain, for someone who knows nothing of <topic>, how"
    - "Describe the role of <topic> in"
    - "Give me <few> tips on"
    - "List <few> ways to"
    - "What should I consider before"
    - "How can <person> use <topic> to"
    - "I am <person> and I need advice. How do I"
    - "Discuss the benefits and drawbacks of"
    - "Compare <topic> and"
    - "Write <piece> about"
    - "Write <piece> on <topic> that"
    - "Write <letter> to <person> asking"
    - "Draft <letter> that"
    - "Imagine that you are <person>. Tell me"
    - "Pretend to be <person> and explain"
    - "Who was"
    - "Tell me about the history of"
    - "Why is <topic> important for"
    - "Help me plan a"
    - "Suggest some ideas for"
    - "Which is better for <person>,"
    - "Summarize the key ideas behind <topic> and"
    - "What would happen if"
  math:
    - "<name1> has <count> <thing1>. A friend gives <name1> <few> more <thing1>, and"
    - "<name1> buys <few> <thing> for $<count> each and <few> <thing> for $<few> each. How much"
    - "<name1> has <few> times as many <thing1> as <name2>. If <name2> has <count> <thing1>, how many"
    - "A <place> sells <count> <thing1> every day. It sells <percent>% more <thing1> on"
    - "There are <large> <group1> in a <place>. <percent>% of the <group1> are"
    - "There are <count> <group1> at the <place>. Half of them leave, and then <few> more arrive. How many"
    - "<name1> earns $<count> an hour and works <few> hours a day. How much"
    - "<name1> has $<large> and spends <fraction> of it on <thing>. How much"
    - "<name1> <activity> <few> miles on Monday, twice as far on Tuesday, and"
    - "<name1> <activity> at <count> miles per hour for <few> hours. How"
    - "It takes <name1> <count> minutes to make <few> <thing1>. How long"
    - "<name1> is <few> years older than <name2>. In <few> years, <name2> will be <count>. How old"
    - "A box holds <count> <thing1>. <name1> needs <large> <thing1>. How many"
    - "<name1> wants to share <large> <thing1> equally among <few> friends. If"
    - "The price of a <good1> is $<large>. The <place> offers a <percent>% discount. What"
    - "<name1> saves $<count> a week to buy a <good> that costs $<large>. How many"
    - "<name1> sold <count> <thing1> in the morning and <few> fewer <thing1> in the afternoon. Each one costs $<few>. What"
    - "A <good> costs $<count> more than a <good>. Together they cost $<large>. What"
    - "A rectangular garden is <count> feet long and <few> feet wide. What"
    - "Every week, <name1> uses <few> <thing1> on weekdays and <few> <thing1> on the weekend. How many"
    - "A bag has <few> red and <few> blue <thing>. What is the probability"
    - "If <few>x + <count> = <large>, what is"
  code:
    - "Write a Python function that takes <data> and returns"
    - "Write a Python function to <verb>"
    - "Write a function that, given <data>, finds"
    - "Write a <language> function that checks whether"
    - "Write a <language> program to <verb>"
    - "Implement <structure> in <language> that"
    - "Create a Python class that"
    - "In Python, how do I <verb>"
    - "Given <data>, write Python code to <verb>"
    - "Write a Python function, with a docstring and type hints, that computes"
    - "Write a recursive function in <language> to"
    - "Write a SQL query that"
    - "Complete this function:\n\ndef <verb1>_<noun>(<argument1>):\n    \"\"\"Given <argument1>, <verb1>"
    - "def <verb>_<noun>(<argument1>: <type>) -> <type>:\n    \"\"\"Return"
    - "from typing import List\n\ndef <verb>_<noun>(<argument>: <type>, <argument>: <type>):\n    \"\"\"Write a function that"
    - "def is_<quality1>(<argument>):\n    \"\"\"Return True if the input is <quality1>, that is, if"
words:
  few: 2..9
  count: 10..60, 10..30, 12, 15, 20, 24, 25, 30, 40, 50
  large: 61..400, 80, 100, 120, 150, 200, 240, 300, 500, 600, 1000, 1200
  percent: 5, 10, 15, 20, 25, 30, 40, 50, 60, 75, 80
  fraction: half, a third, a quarter, 1/3, 1/4, 1/5, 2/3, 2/5, 3/4
  name: >-
    Anna, Ben, Carlos, Dana, Emily, Frank, Grace, Henry, Isabel, Jack, Kim, Liam, Maria, Noah, Olivia, Peter, Rosa,
    Sam, Tina, Victor, Wendy, John, Mary, James, Sarah, Tom, Lisa, Mark, Amy, David
  thing: >-
    apples, books, cookies, pencils, marbles, stickers, tickets, eggs, flowers, cupcakes, bottles, shirts, cards,
    oranges, candles, toys, stamps, sandwiches, balloons, chairs, pizzas, bags of rice, cups of coffee, pairs of shoes
  good: bicycle, laptop, jacket, phone, table, guitar, camera, watch, sofa, lamp
  place: bakery, school, library, farm, store, market, zoo, factory, restaurant, theater
  group: students, workers, children, visitors, customers, animals, players, teachers
  activity: runs, walks, drives, cycles, travels, hikes
  topic: >-
    climate change, machine learning, ancient Rome, nutrition, personal finance, photography, gardening, astronomy,
    the immune system, democracy, renewable energy, classical music, evolution, economics, psychology, cooking,
    the internet, architecture, philosophy, marketing, basketball, travel, social media, the Renaissance, genetics,
    chemistry, education, the oceans, literature, exercise, film, quantum physics, public health, business, law, art
  person: >-
    a teacher, a student, a doctor, a manager, a parent, a scientist, a small business owner, an engineer, a chef,
    a historian, a tour guide, a journalist, a coach, a new colleague, a customer, a musician
  piece: >-
    a short story, a poem, a blog post, a paragraph, an essay, a speech, a product review, a dialogue,
    a news article, an outline
  letter: an email, a polite message, a formal letter, a short note, an announcement
  language: Python, Python, Python, Python, JavaScript, Java, C++
  data: >-
    a list of integers, a string, a list of strings, two lists, a positive integer n, a dictionary, a sentence,
    a sorted array, two numbers, a matrix, a list of numbers and a target value, a binary tree, two strings
  structure: a stack, a queue, a linked list, a binary search, a sorting algorithm, a cache, a hash table, a parser
  verb: count, find, sort, remove, reverse, merge, convert, calculate, filter, split, sum, check, generate, replace
  noun: words, digits, numbers, pairs, vowels, items, values, primes, letters, elements, duplicates, strings
  argument: numbers, text, n, s, lst, arr, words, x, values, string
  type: int, str, list, bool, float, List[int], List[str]
  quality: prime, sorted, balanced, even, valid, unique, symmetric, positive
