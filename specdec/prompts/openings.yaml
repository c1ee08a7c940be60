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
    - "Tell me about <subject>, and why"
    - "What should a beginner know about <subject>, and how"
    - "Explain how <subject> relates to"
    - "Explain <subject> to <person>, and say"
    - "Describe <subject> in a few sentences, and then"
    - "Give an overview of <subject> that"
    - "What are <few> common mistakes about <subject>, and"
    - "What are the causes and effects of"
    - "How has <subject> changed since"
    - "How does <subject> affect"
    - "Why do people care about <subject>, and"
    - "What are the arguments for and against"
    - "Name <few> examples of"
    - "Define <subject>, and give an example of"
    - "Is it true that"
    - "How would you teach <subject> to"
    - "Write <piece> about <subject> that"
    - "Write <piece> in a <tone> tone about"
    - "Write <piece> in which <character>"
    - "Write the opening of a story about <character> who"
    - "Continue this story: One morning, <character>"
    - "Describe <scene> as seen by <character>, and"
    - "Write <letter> in a <tone> tone to"
    - "You are <character>. Introduce yourself, and"
    - "Act as <person>. I will ask you about <subject>. First,"
    - "I want to <goal>. What"
    - "I have <few> weeks to <goal>. Make a plan that"
    - "My friend wants to <goal>, but"
    - "What are the steps to <goal>, and"
    - "What are the best things to do in <country> if"
    - "Tell me about the food and customs of <country>, and"
    - "How do <country> and <country> differ in"
    - "Rewrite this in a <tone> tone: The"
    - "Correct the grammar of this sentence: He"
    - "Summarize this text: Researchers who study <subject> have"
    - "Is this review positive or negative, and why: I bought a <good> and"
    - "Make a table that compares"
    - "Think through this puzzle step by step. If"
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
    - "<name1> is planning <event> and needs <count> <thing>."
    - "<name1> is buying supplies for <event>. <name1> buys <few>"
    - "<name1> runs a <place>. Last week, <name1>"
    - "<name1> and <name2> collect <thing1>. <name1> has <count> more than"
    - "<name1>, <name2> and <name3> share <large> <thing>. <name1> gets"
    - "<name1> has <few> <container1> with <count> <thing1> in each. After"
    - "<name1> reads <count> pages a day. The book has"
    - "<name1> keeps <count> <animal1>. Each of the <animal1> eats"
    - "<name1> pays $<large> a month for rent and $<count> for"
    - "<name1> works <count> hours a week at $<count> an hour, and gets a <percent>% raise."
    - "<name1> spends <fraction> of the day"
    - "<name1> scored <count> points in the first game and <percent>% more in the second."
    - "A farmer has <count> <animal> and <few> times as many <animal>."
    - "A <vehicle1> travels <large> kilometers in <few> hours. If the <vehicle1>"
    - "A <vehicle> uses <few> gallons of fuel for every <large> miles."
    - "A tank holds <large> liters of water and loses <few> liters a minute."
    - "A recipe for <few> people needs <few> cups of"
    - "A class of <count> students is going to a <place>. Tickets cost"
    - "A company made $<large>,000 last year and <percent>% more this year."
    - "In a <place>, <fraction> of the <large> <group> are"
    - "For <event>, <name1> orders <few> <container> of <thing> at $<count> each."
    - "Solve step by step: <name1> had <large> <thing1>, and gave"
    - "The sum of <few> consecutive numbers is"
    - "The average of <few> numbers is <count>. If"
    - "A triangle has sides of <few>, <few> and"
    - "Find the value of x if <few>x - <count> ="
    - "What is <percent>% of <large>, and"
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
    - "Write a Python function to <task>. It should"
    - "Write a <language> function to <task>, and"
    - "How can I <task> in <language>, and"
    - "Write a Python script that <script_task>, and"
    - "Show me <language> code that <script_task>. It must"
    - "Implement <algorithm> in Python, and"
    - "Explain the time complexity of <algorithm>, and write"
    - "Explain <programming_idea> in <language>, with an example that"
    - "Write unit tests for a function that"
    - "My Python code should <task>, but it"
    - "def <verb>_<noun>(<argument>):\n    \"\"\"Your task is to <task>. For example,"
    - "def <verb>_<noun>(<argument>: <type>) -> <type>:\n    \"\"\"You are given <data>. Return"
    - "Finish the code below.\n\ndef <verb>(<argument>, <argument>):\n    # This should <task>, and"
    - "Fill in the body:\n\n```python\ndef get_<noun>(<argument>: <type>):\n    \"\"\"Take <data>, and"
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
  subject: >-
    photosynthesis, plate tectonics, black holes, the water cycle, vaccines, antibiotics, DNA, the nervous system,
    sleep, memory, stress, meditation, diabetes, the heart, volcanoes, earthquakes, hurricanes, rainforests, coral
    reefs, deserts, bees, whales, dinosaurs, bird migration, gravity, electricity, magnetism, relativity,
    thermodynamics, the periodic table, acids and bases, nuclear power, solar panels, batteries, electric cars,
    bridges, airplanes, satellites, the Moon, Mars, robotics, neural networks, encryption, cloud computing, databases,
    smartphones, video games, online privacy, statistics, probability, calculus, geometry, logic, inflation, interest
    rates, the stock market, taxes, insurance, mortgages, international trade, supply chains, start-ups, advertising,
    negotiation, leadership, remote work, job interviews, project management, customer service, elections, human
    rights, the courts, copyright, immigration, the United Nations, poverty, city planning, public transport,
    recycling, farming, ancient Egypt, ancient Greece, the Vikings, the Middle Ages, the Silk Road, the Ottoman
    Empire, the French Revolution, the Industrial Revolution, the First World War, the Cold War, the civil rights
    movement, the printing press, Buddhism, Greek myths, Stoicism, ethics, free will, Shakespeare, poetry, science
    fiction, detective novels, journalism, grammar, learning languages, jazz, rock music, opera, ballet, theater,
    impressionism, sculpture, fashion, animation, chess, soccer, tennis, baseball, the Olympics, swimming, yoga,
    camping, sailing, skiing, coffee, tea, wine, baking bread, vegetarian food, spices, parenting, friendship, dogs,
    cats, woodworking, home repair, retirement
  character: >-
    a retired sailor, a young inventor, a detective, an astronaut, a lonely robot, a queen, a pirate, a wizard, a
    nurse on the night shift, a street musician, a time traveler, a farmer's daughter, a talking fox, a soldier, an
    old librarian, a lost child, a dragon, a taxi driver
  scene: >-
    a storm at sea, a busy market, a quiet forest, a city at night, an abandoned house, a mountain village, a train
    station, a wedding, the first snow, a distant planet
  tone: formal, friendly, humorous, persuasive, dramatic, simple, professional, hopeful
  goal: >-
    learn the piano, run a marathon, save for a house, change careers, start a business, eat better, write a novel,
    pass an exam, move abroad, make new friends, grow vegetables, speak in public, pay off a loan, train a puppy,
    build a website, get organized, buy a used car, paint a room
  country: >-
    Japan, India, China, Brazil, Mexico, Canada, France, Italy, Spain, Germany, Egypt, Kenya, Australia, Norway,
    Turkey, Peru, Thailand, Ireland, Greece, the United States
  event: a birthday party, a picnic, a wedding, a bake sale, a camping trip, a school play, a concert, a fundraiser
  container: boxes, bags, baskets, crates, packs, jars, shelves, trays
  animal: chickens, cows, goats, horses, dogs, cats, rabbits, sheep, ducks, fish
  vehicle: car, train, bus, truck, boat, plane, motorcycle
  task: >-
    find the longest word in a sentence, count the vowels in a string, check whether a string is a palindrome, find
    the second largest number in a list, remove duplicates from a list, flatten a nested list, merge two sorted lists,
    compute a factorial, find the greatest common divisor, list the prime factors of a number, sum the digits of a
    number, convert a number to binary, check whether brackets are balanced, group words that are anagrams, rotate a
    list, transpose a matrix, find the median of a list, count how often each word occurs, swap the case of each
    letter, find the common elements of two lists, sort a dictionary by its values, compute the area of a circle,
    convert Celsius to Fahrenheit, find the nth Fibonacci number, validate an email address, split a list into chunks,
    find the missing number in a range, keep only the odd numbers, compute a running total, shift each letter of a
    text, find the depth of a tree, reverse a linked list, find the days between two dates, round a number, sort a
    list of tuples, find the most frequent element, find all the substrings of a string, check whether a year is a
    leap year
  script_task: >-
    reads a CSV file, downloads a web page, renames the files in a folder, parses JSON, plots a chart, sends an email,
    queries a database, serves a REST API, plays a guessing game, trains a classifier, logs errors to a file, keeps a
    to-do list, generates a password, resizes images
  algorithm: >-
    quicksort, merge sort, bubble sort, binary search, breadth-first search, depth-first search, Dijkstra's algorithm,
    the sieve of Eratosthenes, edit distance, the knapsack problem, a heap, a trie, linear regression
  programming_idea: >-
    recursion, inheritance, exceptions, closures, generators, threads, regular expressions, interfaces, dynamic
    programming, memory management, asynchronous code, unit testing
